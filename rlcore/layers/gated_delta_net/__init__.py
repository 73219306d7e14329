"""Gated DeltaNet: a short causal convolution, and then a recurrent state that the delta rule updates."""
