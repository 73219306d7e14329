"""Model families and the slice map. The names here are public: a user's own family is written with them."""

from rlcore.families.architecture import Architecture, Attention, Experts, TensorNames
from rlcore.families.hf_config import ConfigFields, read_decoder, with_windows

__all__ = ["Architecture", "Attention", "ConfigFields", "Experts", "TensorNames", "read_decoder", "with_windows"]
