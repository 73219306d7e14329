"""Every recipe key, with its type, default, range and meaning. The manual and the studio are made from these."""

from rlcore.config.schema.recipe import Recipe

__all__ = ["Recipe"]
