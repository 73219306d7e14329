"""Every recipe key, declared as `rlcore.config.setting` describes. The manual and the studio are made from these."""

from rlcore.config.schema.recipe import Recipe

__all__ = ["Recipe"]
