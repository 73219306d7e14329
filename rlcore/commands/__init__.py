"""A module for each command: what `rlcore.cli` and the Python API call."""
