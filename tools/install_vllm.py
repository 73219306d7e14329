"""Install vLLM into this environment: the official wheel with a GPU, and else a build from vLLM's source package.

    python -m tools.install_vllm

vLLM publishes no CPU wheel on PyPI, and its own CPU build downloads oneDNN. So this compiles its AVX2 kernels
without oneDNN, and vLLM then multiplies matrices with PyTorch. It needs x86-64 and g++ 12 or newer, and takes about
6 CPU-minutes. The wheel is kept in ~/.cache/rlcore. Either way, PyTorch becomes the release that vLLM needs.
"""

import os
import platform
import re
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from concurrent.futures import ThreadPoolExecutor
from importlib.metadata import version
from pathlib import Path

VERSION, TORCH_VERSION, TORCHVISION_VERSION = "0.36.0", "2.14.0", "0.29.0"
OPTIMIZATION = os.environ.get("VLLM_OPTIMIZATION", "-O2")  # for tests on tiny models, a lower level compiles sooner
BUILD_TOOLS = ["setuptools>=77,<81", "setuptools-scm", "setuptools-rust", "wheel", "jinja2", "regex"]
FLAGS = [
    *("-std=gnu++20", OPTIMIZATION, "-fPIC", "-fopenmp", "-mf16c", "-mavx2"),
    *("-DVLLM_CPU_EXTENSION", "-DVLLM_NUMA_DISABLED", "-DPy_LIMITED_API=3", "-DTORCH_EXTENSION_NAME=_C"),
    "-DVLLM_STANDALONE_CPU_MRV2",
]
# What the model runner without Triton needs. vLLM's own build leaves these out on x86-64.
RUNNER_KERNELS = ["csrc/cpu/block_table.cpp", "csrc/cpu/input_batch.cpp"]
WHEEL = f"vllm-{VERSION}+cpu-cp{sysconfig.get_config_var('py_version_nodot')}-*.whl"


def python(*arguments: object, **environment: str) -> None:
    subprocess.run([sys.executable, *map(str, arguments)], check=True, env=os.environ | environment)


def pip(*arguments: object, **environment: str) -> None:
    python("-m", "pip", "--quiet", *arguments, **environment)


def compile_kernels(source: Path) -> Path:
    from torch.utils.cpp_extension import include_paths, library_paths

    from rlcore.cluster.hardware import usable_cores

    python(source / "csrc/cpu/generate_cpu_attn_dispatch.py")
    bindings = source / "csrc/cpu/torch_bindings.cpp"
    onednn_block = r"#if defined\(__AVX512F__\) \|\| defined\(__AVX2__\)(.*\\\n)+.*"
    text, count = re.subn(onednn_block, "#if 0", bindings.read_text())
    assert count == 1, "vLLM registers its oneDNN kernels in another way"
    bindings.write_text(text)
    listing = (source / "cmake/cpu_extension.cmake").read_text().partition("set(VLLM_EXT_SRC_AVX2")[2].partition(")")[0]
    files = [source / name for name in [*re.findall(r'"(.+\.cpp)"', listing), *RUNNER_KERNELS] if "dnnl" not in name]
    headers = [f"-I{folder}" for folder in [source / "csrc", sysconfig.get_path("include"), *include_paths()]]

    def compile_one(file: Path) -> Path:
        subprocess.run(["g++", "-w", *FLAGS, *headers, "-c", file, "-o", file.with_suffix(".o")], check=True)
        print(f"compiled {file.name}", flush=True)
        return file.with_suffix(".o")

    with ThreadPoolExecutor(usable_cores()) as pool:
        objects = list(pool.map(compile_one, files))
    libraries = [*(f"-L{folder}" for folder in library_paths()), "-ltorch", "-ltorch_cpu", "-lc10"]
    subprocess.run(["g++", "-shared", "-fopenmp", *objects, *libraries, "-o", source / "kernels.so"], check=True)
    return source / "kernels.so"


def build_wheel(scratch: Path, cache: Path) -> None:
    # Without a device or a Rust compiler, vLLM's setup.py packages its Python files and builds nothing.
    python_only = {"VLLM_TARGET_DEVICE": "empty", "CARGO": "false", "RUSTC": "false"}
    alone = ["--no-deps", "--no-build-isolation"]
    pip("install", *BUILD_TOOLS)
    wanted = [f"vllm=={VERSION}", "--no-binary=vllm", f"--dest={scratch}"]
    pip("download", *alone, *wanted, **python_only, VLLM_VERSION_OVERRIDE=VERSION)
    source, unpacked = scratch / f"vllm-{VERSION}", scratch / f"vllm-{VERSION}+cpu"
    python("-m", "tarfile", "--extract", f"{source}.tar.gz", scratch)
    pip("wheel", *alone, f"--wheel-dir={scratch}", source, **python_only, VLLM_VERSION_OVERRIDE=f"{VERSION}+cpu")
    python("-m", "wheel", "unpack", *scratch.glob("*.whl"), f"--dest={scratch}")
    kernels = compile_kernels(source)
    for name in ("_C", "_C_AVX512", "_C_AVX2"):  # vLLM imports one of them, by the CPU's features
        shutil.copy(kernels, unpacked / "vllm" / f"{name}.abi3.so")
    (scratch / "packed").mkdir()
    python("-m", "wheel", "pack", unpacked, f"--dest-dir={scratch / 'packed'}")
    (wheel,) = (scratch / "packed").iterdir()
    wheel.rename(cache / wheel.name)


def main() -> None:
    if version("torch").partition("+")[0] != TORCH_VERSION:
        pip("install", f"torch=={TORCH_VERSION}")
    import torch  # only now, so that it is the release against which the kernels are built

    if torch.cuda.is_available():
        pip("install", f"vllm=={VERSION}")
        return
    caches = Path(os.environ.get("XDG_CACHE_HOME", "~/.cache")).expanduser()
    cache = caches / "rlcore" / f"torch-{torch.__version__}{OPTIMIZATION}"
    if not any(cache.glob(WHEEL)):
        if platform.machine() != "x86_64" or not shutil.which("g++"):
            sys.exit("error: building vLLM for CPUs needs an x86-64 machine with g++")
        print(f"Building vLLM {VERSION} for CPUs. This takes several minutes, once.", flush=True)
        cache.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=cache) as scratch:
            build_wheel(Path(scratch), cache)
    pip("install", *cache.glob(WHEEL), f"torchvision=={TORCHVISION_VERSION}")  # its Qwen3.5 imports that


if __name__ == "__main__":
    main()
