"""Every workaround for a dependency, and nothing else."""
