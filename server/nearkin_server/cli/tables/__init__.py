"""Reading and writing the files that users have, a page of rows at a time."""
