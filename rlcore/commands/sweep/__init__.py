"""`rlcore sweep`: a run for each of several settings, and their ranking."""
