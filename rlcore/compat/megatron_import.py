"""Importing Megatron-Core without a page of warnings on every rank."""

import importlib
import logging
import warnings

from rlcore.compat.kernel_libraries import hide_broken_libraries

_PARTS = ("models.gpt.gpt_layer_specs", "distributed", "optimizer", "pipeline_parallel.fine_grained_activation_offload")


def import_megatron() -> None:
    """Megatron warns about each optional package that it misses, though nothing here needs one."""
    warnings.filterwarnings("ignore", module=r"megatron\.")
    warnings.filterwarnings("ignore", r".*torch\.distributed\..* is deprecated", FutureWarning)  # it calls old names
    logging.getLogger("megatron").setLevel(logging.ERROR)
    logging.getLogger("torch.utils.cpp_extension").setLevel(logging.ERROR)  # reports a missing GPU when imported
    hide_broken_libraries()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for part in _PARTS:
            importlib.import_module(f"megatron.core.{part}")
