"""Compiling the C++ files of this folder into a library, keeping it on disk, and calling its functions.

The files include nothing of PyTorch's, so they compile in about a second and serve every release of it. Sizes are
arguments, so one library for each dtype serves every model and pack.
"""

import ctypes
import functools
import hashlib
import os
import platform
import shlex
import subprocess
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from rlcore.core.files import expanded, partial_name, sync

CHUNK_TOKENS = 64  # over which one thread sums up the gradient of a norm's weight
_SOURCES = Path(__file__).parent
_FLAGS = ("-std=c++17", "-O2", "-fopenmp", "-ffp-contract=fast", "-fno-math-errno", "-fno-exceptions")


class Instructions(NamedTuple):
    lanes: int  # fp32 numbers in a vector
    flags: tuple[str, ...] = ()


# By PyTorch's name for what the CPU has. With -march=native, a library in a shared folder could crash on another node.
_INSTRUCTIONS = {
    "AVX2": Instructions(8, ("-mavx2", "-mfma")),
    "AVX512": Instructions(16, ("-mavx512f", "-mavx512vl", "-mavx512bw", "-mavx512dq", "-mfma")),
}
INSTRUCTIONS = _INSTRUCTIONS.get(torch.backends.cpu.get_cpu_capability(), Instructions(4))


class NotCompiled(Exception):
    pass


def call(name: str, dtype: torch.dtype, *arguments: Tensor | int | float | None) -> None:
    """Calls a function of the library for `dtype`, with the number of threads before these arguments.

    C++ gets a tensor as its address, so it must be contiguous, and of the type that the function declares.
    """
    converted: list[object] = [ctypes.c_long(torch.get_num_threads())]
    for argument in arguments:
        if isinstance(argument, int):
            converted.append(ctypes.c_long(argument))
        elif isinstance(argument, float):
            converted.append(ctypes.c_float(argument))
        elif argument is None:
            converted.append(None)
        else:
            assert argument.is_contiguous()
            converted.append(ctypes.c_void_p(argument.data_ptr()))
    getattr(library(dtype, INSTRUCTIONS), name)(*converted)


@functools.cache
def library(dtype: torch.dtype, instructions: Instructions) -> ctypes.CDLL:
    is_bf16 = {torch.float32: 0, torch.bfloat16: 1}[dtype]
    constants = {"LANES": instructions.lanes, "BF16": is_bf16, "CHUNK_TOKENS": CHUNK_TOKENS}
    flags = [*_FLAGS, *instructions.flags, *(f"-D{name}={value}" for name, value in constants.items())]
    with suppress(OSError):
        return _from_cache(flags)
    with tempfile.TemporaryDirectory() as folder:  # the cache is read-only, full or not private; that only costs time
        _compile(flags, file := Path(folder, "kernels.so"))
        return ctypes.CDLL(str(file))


def _from_cache(flags: list[str]) -> ctypes.CDLL:
    """Ranks that start together each compile a file of their own. Whichever gets the name, it is a whole one."""
    sources = [file.read_bytes() for pattern in ("*.h", "*.cpp") for file in sorted(_SOURCES.glob(pattern))]
    key = hashlib.sha256(repr([sources, flags, platform.machine(), platform.libc_ver()]).encode()).hexdigest()
    file = _private_folder() / f"{key[:32]}.so"
    with suppress(OSError):
        return ctypes.CDLL(str(file))
    partial = partial_name(file)
    try:
        partial.touch()  # so that a folder which cannot be written is not taken for a fault of the compiler
        _compile(flags, partial)
        sync(partial)
        partial.replace(file)
    finally:
        partial.unlink(missing_ok=True)
    return ctypes.CDLL(str(file))


def _private_folder() -> Path:
    """Loading a library runs its code, so no other user may be able to put one there."""
    folder = expanded(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "rlcore" / f"kernels-{os.getuid()}"
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    if (status := folder.stat()).st_uid != os.getuid() or status.st_mode & 0o022:
        raise PermissionError(f"other users can write to {folder}")
    return folder


def compiler_command() -> list[str]:
    return shlex.split(os.environ.get("CXX") or "c++")


def _compile(flags: list[str], file: Path) -> None:
    compiler = compiler_command()
    source = "".join(f'#include "{each.name}"\n' for each in sorted(_SOURCES.glob("*.cpp")))
    command = [*compiler, *flags, f"-I{_SOURCES}", "-shared", "-fPIC", "-o", str(file), "-x", "c++", "-"]
    try:
        result = subprocess.run(command, input=source, capture_output=True, text=True, check=False)
    except OSError as error:
        raise NotCompiled(f"cannot run {compiler[0]} ({error.strerror}); install g++, or set CXX") from None
    if result.returncode:
        errors = [line for line in result.stderr.splitlines() if "error" in line]
        raise NotCompiled(f"{compiler[0]} failed: {errors[0] if errors else result.stderr.strip()}")
