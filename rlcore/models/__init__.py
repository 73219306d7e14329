"""The Megatron model and the project's parallel layers."""

from rlcore.compat.megatron_import import import_megatron

import_megatron()
