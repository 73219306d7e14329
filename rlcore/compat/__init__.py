"""Patches and workarounds for dependencies, and nothing else."""
