"""The Megatron model: its config, its heads, log-probs and LoRA adapters. Its layers come from `rlcore.layers`."""

from rlcore.compat.megatron_import import import_megatron

import_megatron()
