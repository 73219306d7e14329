"""Apart from the package's `__init__`, which imports the top layer."""

__version__ = "0.1.0"
