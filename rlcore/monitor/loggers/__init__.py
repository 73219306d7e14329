"""Where metrics and samples go besides the run's own files."""
