"""Which library's kernels a run trains with."""

from rlcore.compat.megatron_import import BROKEN, LIBRARIES, import_failure
from rlcore.config.schema.models import ModelConfig
from rlcore.core.errors import UserError
from rlcore.core.machine import Machine

_DESCRIPTIONS = {
    "transformer_engine": "Transformer Engine's layers and optimizer",
    "apex": "Apex's norm and optimizer",
    "pytorch": "PyTorch's",
}


def choose_kernels(model: ModelConfig, machine: Machine) -> tuple[str, str]:
    """The name in the recipe, and a description for the user."""
    if obstacle := machine.kernel_obstacles.get(model.kernels):
        raise UserError(f"model.kernels={model.kernels} cannot be used: {obstacle}; set model.kernels=auto")
    name = usable_kernels(machine)[0] if model.kernels == "auto" else model.kernels
    description = _DESCRIPTIONS[name]
    if name == "transformer_engine" and model.lora.rank:
        description = "Transformer Engine's optimizer, and PyTorch's layers, which LoRA needs"
    if model.kernels == "auto":
        description += "".join(f"; not {library}: {why}" for library, why in broken_kernels(machine).items())
    return name, description


def usable_kernels(machine: Machine) -> list[str]:
    """The fastest first."""
    return [name for name in _DESCRIPTIONS if name not in machine.kernel_obstacles]


def broken_kernels(machine: Machine) -> dict[str, str]:
    """The libraries that are installed and fail to import, with the reason."""
    return {name: why for name, why in machine.kernel_obstacles.items() if why.startswith(BROKEN)}


def kernel_obstacles(device_kind: str) -> dict[str, str]:
    """On this machine. With GPUs, it imports the libraries that are installed."""
    if device_kind != "cuda":
        return dict.fromkeys(LIBRARIES, "it needs GPUs, and this run is on CPUs")
    return {name: failure for name in LIBRARIES if (failure := import_failure(name))}
