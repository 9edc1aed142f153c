"""Immutable runs of rows: their vectors, columns, id index, filters and files."""
