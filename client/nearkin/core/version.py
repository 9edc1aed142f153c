"""The release. Both packages are built with this number."""

__version__ = "0.2.0"
