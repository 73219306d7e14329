"""The built-in engine: one generic decoder at TP1, with continuous batching."""
