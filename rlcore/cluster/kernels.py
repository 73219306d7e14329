"""Which library's kernels a run trains with. Nothing here imports one."""

from importlib.util import find_spec

from rlcore.config.schema.models import ModelConfig
from rlcore.core.errors import UserError
from rlcore.core.machine import Machine

# The package called apex on PyPI is another project, so NVIDIA's is known by its compiled modules.
_MODULES = {"transformer_engine": ["transformer_engine"], "apex": ["apex", "amp_C", "fused_layer_norm_cuda"]}


def choose_kernels(model: ModelConfig, machine: Machine) -> tuple[str, str]:
    """The name in the recipe, and a description for the user."""
    if obstacle := machine.kernel_obstacles.get(model.kernels):
        raise UserError(f"model.kernels={model.kernels} cannot be used: {obstacle}; set model.kernels=auto")
    name = usable_kernels(machine)[0] if model.kernels == "auto" else model.kernels
    descriptions = {
        "transformer_engine": "Transformer Engine's layers and optimizer",
        "apex": "Apex's norm and optimizer",
        "pytorch": "PyTorch's",
    }
    if name == "transformer_engine" and model.lora.rank:
        return name, "Transformer Engine's optimizer, and PyTorch's layers, which LoRA needs"
    return name, descriptions[name]


def usable_kernels(machine: Machine) -> list[str]:
    """The fastest first."""
    return [name for name in (*_MODULES, "pytorch") if name not in machine.kernel_obstacles]


def kernel_obstacles(device_kind: str) -> dict[str, str]:
    """On this machine."""
    return {name: obstacle for name in _MODULES if (obstacle := _obstacle(name, device_kind))}


def _obstacle(name: str, device_kind: str) -> str | None:
    if missing := [module for module in _MODULES[name] if find_spec(module) is None]:
        return f"the module {missing[0]} is not installed"
    return None if device_kind == "cuda" else "it needs GPUs, and this run is on CPUs"
