"""What one rank hosts: the roles, wired together."""
