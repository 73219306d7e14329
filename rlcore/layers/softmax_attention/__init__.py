"""Causal grouped-query attention with RoPE, over the whole context or a sliding window."""
