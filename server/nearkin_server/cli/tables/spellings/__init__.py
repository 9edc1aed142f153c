"""How people write numbers, dates and vectors as text. Arrow arrays in, Arrow arrays out."""
