"""One reader for each family of formats. They find a file's cells, and not what those mean.

A reader raises `ValueError`, with the reason, for a file that is not of its format.
"""
