"""The cases that fit this machine."""

import platform
import re
from collections.abc import Iterator
from dataclasses import dataclass
from importlib.util import find_spec
from itertools import product
from pathlib import Path

import psutil
import torch

from rlcore.cluster import hardware
from rlcore.cluster.placement import Devices, place
from rlcore.commands.plan import Planner
from rlcore.config.load import recipe_to_plan
from rlcore.core.errors import UserError
from rlcore.core.files import write_json
from rlcore.families.layouts import check_split
from tools.shapes import SHAPES


@dataclass(frozen=True)
class Size:
    shapes: tuple[str, ...]
    prompts: int
    prompt_tokens: int
    new_tokens: int
    steps: int


SIZES = {
    "small": Size(("tiny", "small"), prompts=4, prompt_tokens=48, new_tokens=16, steps=6),
    "full": Size(("qwen3_600m", "qwen3_1700m", "qwen3_8b", "qwen3_30b_a3b"), 64, 512, 512, 6),
}


@dataclass(frozen=True)
class Machine:
    name: str  # results are compared only under the same
    ranks: int
    bytes_per_rank: float
    is_gpu: bool

    @classmethod
    def found(cls) -> "Machine":
        if count := torch.cuda.device_count():
            memory = torch.cuda.get_device_properties(0).total_memory
            return cls(f"{count} x {torch.cuda.get_device_name()}", count, 0.85 * memory, True)
        # Virtual machines give different generations the same name.
        traits = re.findall(
            r"^(?:model name|cpu family|model)\s*: (.*)", Path("/proc/cpuinfo").read_text(), re.MULTILINE
        )
        cores, kind = hardware.usable_cores(), " ".join(traits[:3][::-1]) or platform.machine()
        name = f"{cores} x {kind}, {torch.backends.cpu.get_cpu_capability()}"
        return cls(name, min(cores, 8), 0.7 * psutil.virtual_memory().total / min(cores, 8), False)


@dataclass(frozen=True)
class Case:
    shape: str
    degrees: tuple[int, int, int]  # TP, PP, DP
    algorithm: str
    engine: str

    @property
    def ranks(self) -> int:
        return self.degrees[0] * self.degrees[1] * self.degrees[2]

    @property
    def name(self) -> str:
        return "{}/tp{}-pp{}-dp{}/{}/{}".format(self.shape, *self.degrees, self.algorithm, self.engine)

    def settings(self, size: Size, machine: Machine, scratch: Path) -> list[str]:
        tp, pp, dp = self.degrees
        threads = "null" if machine.is_gpu else 1  # so that a rank is a core, as it is a GPU
        return [
            *(f"model.path={scratch / self.shape}", f"algorithm.name={self.algorithm}", "algorithm.group_size=8"),
            *(f"parallel.tp={tp}", f"parallel.pp={pp}", f"parallel.dp={dp}", f"parallel.threads={threads}"),
            *(f"rollout.engine={self.engine}", "rollout.ignore_eos=true", f"rollout.max_new_tokens={size.new_tokens}"),
            *(f"train.steps={size.steps}", f"train.prompts_per_step={size.prompts}", "optim.lr=1e-3"),
            *("eval.sets={}", "checkpoint.enabled=false", f"data.path={scratch / 'rows.jsonl'}"),
            f"reward.name={Path(__file__).with_name('reward.py')}:low_tokens",
        ]


def cases(size: Size, machine: Machine, scratch: Path) -> Iterator[Case]:
    """It writes each model's config into `scratch`."""
    counts = [count for count in (2, 4, 8) if count <= machine.ranks]
    layouts = [
        (1, 1, 1),
        *(each for n in counts for each in [(1, 1, n), (n, 1, 1), (1, n, 1)]),
        *[(2, 2, 2)] * (8 in counts),
    ]
    for shape in size.shapes:
        (scratch / shape).mkdir()
        write_json(SHAPES[shape], scratch / shape / "config.json")
    engines = ["builtin", *["vllm"] * bool(find_spec("vllm"))]
    for case in (Case(*each) for each in product(size.shapes, layouts, ("grpo", "ppo"), engines)):
        if _fits(case, size, machine, scratch):
            yield case


def _fits(case: Case, size: Size, machine: Machine, scratch: Path) -> bool:
    dtype = "bfloat16" if machine.is_gpu else "float32"
    recipe = recipe_to_plan("quickstart", [*case.settings(size, machine, scratch), f"model.dtype={dtype}"])
    sizer = Planner.of(recipe, size.prompt_tokens).sizer
    try:
        check_split(recipe.parallel, sizer.models["policy"])
    except UserError:
        return False
    memory = sizer.fullest(recipe, place(recipe, sizer.models, Devices("cpu")))
    vllms_share = 0.45 * machine.bytes_per_rank if machine.is_gpu and case.engine == "vllm" else 0
    return max(memory.peak, memory.peak - memory.activations + vllms_share) <= machine.bytes_per_rank
