"""The dense gated MLP: SwiGLU or GeGLU."""
