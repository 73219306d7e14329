"""Benchmarks, drills and helpers. Run them from the checkout, as `python -m tools.NAME`."""
