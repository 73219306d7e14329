"""Convert a random bf16 model with the sizes of Llama 3.2 3B each way, and measure the command's memory.

    python -m tools.conversion_memory [a folder with 20 GiB free]

The memory is the peak of the process's anonymous pages, read from /proc every 2 ms. Pages of the memory-mapped source
do not count: the kernel can drop them at any time. Exits with 1 at 3 GiB or more, or if a bit has changed.
"""

import argparse
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch
from safetensors import safe_open
from safetensors.torch import save_file
from transformers import LlamaConfig, LlamaForCausalLM

from rlcore.core.files import read_json, write_json
from rlcore.formats.hf_folder import INDEX_FILE

MAX_GIB = 3.0
SIZES = {
    **{"hidden_size": 3072, "intermediate_size": 8192, "num_hidden_layers": 28, "vocab_size": 128_256},
    **{"num_attention_heads": 24, "num_key_value_heads": 8, "tie_word_embeddings": True},
}


def write_random_model(folder: Path) -> int:
    """A file for each tensor, so that this needs little memory too. Returns the number of parameters."""
    with torch.device("meta"):
        model = LlamaForCausalLM(LlamaConfig(**SIZES, dtype="bfloat16"))
    model.config.save_pretrained(folder)
    files: dict[str, str] = {}
    for name, weight in model.named_parameters():
        files[name] = f"model-{len(files)}.safetensors"
        save_file({name: torch.empty(weight.shape, dtype=torch.bfloat16).uniform_(-1, 1)}, folder / files[name])
    write_json({"weight_map": files}, folder / INDEX_FILE)
    return sum(weight.numel() for weight in model.parameters())


def peak_gib(direction: str, source: Path, destination: Path) -> float:
    words = [sys.executable, "-m", "rlcore", "convert", direction, str(source), str(destination)]
    peak, start = 0.0, time.monotonic()
    with subprocess.Popen(words, stdout=subprocess.DEVNULL) as process:
        while process.poll() is None:
            if found := re.search(r"RssAnon:\s+(\d+)", Path(f"/proc/{process.pid}/status").read_text()):
                peak = max(peak, int(found[1]) / 2**20)
            time.sleep(0.002)
    if process.returncode:
        sys.exit(f"{direction} failed")
    print(f"{direction}  {peak:.2f} GiB of anonymous memory, {time.monotonic() - start:.0f} s", flush=True)
    return peak


def have_same_bits(first: Path, second: Path) -> bool:
    files = {folder: read_json(folder / INDEX_FILE)["weight_map"] for folder in (first, second)}

    def bits(folder: Path, name: str) -> torch.Tensor:
        with safe_open(folder / files[folder][name], framework="pt") as stored:
            tensor: torch.Tensor = stored.get_tensor(name)
            return tensor.view(torch.int16)

    same_names = files[first].keys() == files[second].keys()
    return same_names and all(bits(first, name).equal(bits(second, name)) for name in files[first])


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("scratch", nargs="?", help="by default, the system's temporary folder")
    with tempfile.TemporaryDirectory(dir=parser.parse_args().scratch) as scratch:
        source, megatron, back = (Path(scratch, name) for name in ("source", "megatron", "back"))
        print(f"{write_random_model(source):,} parameters", flush=True)
        peaks = peak_gib("hf-to-megatron", source, megatron), peak_gib("megatron-to-hf", megatron, back)
        is_same = have_same_bits(source, back)
    print("every bit came back" if is_same else "THE WEIGHTS CHANGED")
    return int(max(peaks) >= MAX_GIB or not is_same)


if __name__ == "__main__":
    sys.exit(main())
