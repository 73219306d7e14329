"""A text model inside a multimodal one goes by the tensor names that it would have alone."""

import re


def name_alone(stored: str) -> str:
    """transformers has nested the text model in several ways."""
    return re.sub(r"^(model\.)?language_model\.(model\.)?", "model.", stored).replace("model.lm_head.", "lm_head.")


def name_in_memory(alone: str) -> str:
    """The module's path once transformers has loaded the whole model."""
    return alone.replace("model.", "model.language_model.", 1)
