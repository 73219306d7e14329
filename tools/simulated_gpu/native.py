"""Compiling guard.cpp, and importing PyTorch with it. A process that has done so can use no real GPU."""

import ctypes
import hashlib
import importlib
import os
import subprocess
import sys
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path

COMPILER = "g++"
_SOURCE = Path(__file__).with_name("guard.cpp")
_BUILT = Path(__file__).parents[2] / "build" / "simulated_gpu"


def start() -> None:
    if "torch" in sys.modules:
        raise RuntimeError("a simulated GPU needs a process that has not imported PyTorch yet")
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    os.environ["TORCHDYNAMO_DISABLE"] = "1"  # Megatron compiles a few functions, which would need a driver
    library = ctypes.CDLL(str(_compiled()))
    library.register_hooks()
    importlib.import_module("torch")
    library.register_guard()
    importlib.import_module("tools.simulated_gpu.stand_ins").install()


def _compiled() -> Path:
    """Once for each installation of PyTorch."""
    spec = find_spec("torch")
    assert spec and spec.origin
    torch = Path(spec.origin).parent
    key = hashlib.sha256(f"{torch} {version('torch')} {_SOURCE.read_text()}".encode()).hexdigest()[:16]
    library = _BUILT / f"guard-{key}.so"
    if not library.exists():
        _BUILT.mkdir(parents=True, exist_ok=True)
        partial = library.with_suffix(f".{os.getpid()}")  # several test processes may compile at once
        linking = [f"-L{torch}/lib", f"-Wl,-rpath,{torch}/lib", "-lc10", "-ltorch_cpu"]
        options = ["-std=c++20", "-shared", "-fPIC", f"-I{torch}/include", "-o", str(partial)]
        subprocess.run([COMPILER, *options, str(_SOURCE), *linking], check=True)
        partial.replace(library)
    return library
