"""Packing, pipeline schedules and the optimizer."""

from rlcore.compat.megatron_import import import_megatron

import_megatron()
