"""Workflows, and the episodes in which they talk to the model."""
