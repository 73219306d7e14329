"""Metrics, loggers and the console."""
