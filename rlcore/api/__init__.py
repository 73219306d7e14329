"""One function per command: checks across recipe, model and data, and the wiring."""
