"""Collections: their names and aliases, their writes and their status."""
