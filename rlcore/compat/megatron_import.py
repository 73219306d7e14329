"""Importing Megatron-Core quietly, and beside a broken Transformer Engine or Apex.

Those two may be installed and still fail to import: `pip install transformer-engine` without its extras raises a
RuntimeError, and a build for another CUDA an OSError. Megatron imports both whatever the recipe says, and survives
only an ImportError.
"""

import functools
import logging
import sys
import warnings
from importlib import import_module
from importlib.util import find_spec

from rlcore.core.errors import first_line

# The package called apex on PyPI is another project, so NVIDIA's is known by its compiled modules.
LIBRARIES = {
    "transformer_engine": ["transformer_engine.pytorch"],
    "apex": ["apex.optimizers", "amp_C", "fused_layer_norm_cuda"],
}
BROKEN = "it is installed, but its import fails"
_PARTS = ("models.gpt.gpt_layer_specs", "distributed", "optimizer", "pipeline_parallel.fine_grained_activation_offload")


@functools.cache
def import_failure(library: str) -> str | None:
    """Why the library cannot be used. From then on, an import of a broken one raises an ImportError."""
    if find_spec(library) is None:
        return f"the module {library} is not installed"
    try:
        with warnings.catch_warnings(action="ignore"):
            for module in LIBRARIES[library]:
                import_module(module)
    except Exception as error:
        for name in [name for name in sys.modules if name.startswith(f"{library}.")]:
            del sys.modules[name]
        sys.modules[library] = None  # type: ignore[assignment]
        return f"{BROKEN}: {first_line(error)}"
    return None


def import_megatron() -> None:
    """Megatron warns about each optional package that it misses, though nothing here needs one."""
    warnings.filterwarnings("ignore", module=r"megatron\.")
    warnings.filterwarnings("ignore", r".*torch\.distributed\..* is deprecated", FutureWarning)  # it calls old names
    logging.getLogger("megatron").setLevel(logging.ERROR)
    logging.getLogger("torch.utils.cpp_extension").setLevel(logging.ERROR)  # reports a missing GPU when imported
    for library in LIBRARIES:
        import_failure(library)  # hides it if it is broken
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for part in _PARTS:
            import_module(f"megatron.core.{part}")
