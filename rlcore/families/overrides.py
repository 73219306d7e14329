"""`model.config_overrides`: changing a config.json before anything reads it."""

from typing import Any

from rlcore.core.errors import UserError

_OLDER_ROPE = ("rope_theta", "rope_scaling", "rope_local_base_freq")


def overridden(config: dict[str, Any], overrides: dict[str, Any]) -> dict[str, Any]:
    """A copy. Blocks are merged, and any other value is replaced."""
    _check_rope_spelling(config, overrides)
    changed = dict(config)
    for name, value in overrides.items():
        both_blocks = isinstance(value, dict) and isinstance(config.get(name), dict)
        changed[name] = overridden(config[name], value) if both_blocks else value
    if "rope_type" in overrides and "type" in changed:  # its older name, which some readers prefer
        changed["type"] = overrides["rope_type"]
    if "type" in overrides and "rope_type" in changed:
        changed["rope_type"] = overrides["type"]
    return changed


def _check_rope_spelling(config: dict[str, Any], overrides: dict[str, Any]) -> None:
    """Given both spellings, transformers silently drops parts of one, and which parts depends on its version."""
    if config.get("rope_parameters"):
        wrong, right = [name for name in _OLDER_ROPE if name in overrides], "rope_parameters"
    else:
        wrong, right = [name for name in overrides if name == "rope_parameters"], "rope_theta and rope_scaling"
    if wrong:
        raise UserError(f"model.config_overrides sets {wrong[0]}, but this config.json has {right}; override that")
