"""The release. Both packages are built with this number."""

__version__ = "0.1.0"
