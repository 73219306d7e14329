"""Compare the planner's peak with the measured one.

    python -m tools.planner_check

The measure is the peak of PyTorch's allocations on the fullest rank, over its start and two whole steps on CPUs.
Exits with 1 if a peak is off by over 20%.
"""

import os
import sys
import tempfile
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from rlcore.cluster.ray_launcher import ray_launcher
from rlcore.cluster.worker import WorkerSetup
from rlcore.commands.proofs.random_work import random_groups
from rlcore.config.schema.running import RayConfig
from rlcore.core.engine import Request, Sampling, Stream
from rlcore.core.workers import Call, RankInfo
from rlcore.engines.generation import generate
from rlcore.planning.memory import Sizer
from rlcore.planning.workload import Workload
from rlcore.run.models import balancer_for
from tools.allocations import peak_allocated
from tools.random_model import random_setup
from tools.shapes import SHAPES, with_experts

_BATCH = Workload(prompt=128, reply=96, group_size=4, prompts=8, minibatches=1)
_LONG = replace(_BATCH, prompt=640, reply=64, prompts=4)
_EXPERTS = with_experts(SHAPES["tiny"] | {"head_dim": 32}, 8, 2, 128)
CASES = {
    "16M, one rank": (SHAPES["small"], _BATCH, ""),
    "16M, TP2, recompute, long": (
        SHAPES["small"],
        _LONG,
        "parallel.tp=2 parallel.sequence_parallel=true train.recompute=true",
    ),
    "16M, PP2, a reference": (SHAPES["small"], _BATCH, "parallel.pp=2 algorithm.kl_coef=0.1"),
    "1M, DP2, PPO, bf16": (SHAPES["tiny"], _BATCH, "parallel.dp=2 algorithm.name=ppo model.dtype=bfloat16"),
    "2M with experts, EP2": (_EXPERTS, _BATCH, "parallel.dp=2 parallel.ep=2"),
    "135M, LoRA": (SHAPES["smollm2_135m"], replace(_BATCH, prompts=1, reply=32), "model.lora.rank=16"),
}


@dataclass
class Measured:
    """Takes a worker's place, and builds the real one only when it measures."""

    setup: WorkerSetup
    work: Workload

    def __call__(self, info: RankInfo) -> Any:
        self._info = info
        return self

    def close(self) -> None:
        pass

    def peak(self) -> int:
        import rlcore.trainer.roles  # noqa: F401 (the profiler would slow the import down)

        return peak_allocated(self._run)

    def _run(self) -> None:
        setup, work, rank = self.setup, self.work, self._info.rank
        worker: Any = setup(self._info)
        model = setup.source.architecture
        groups = random_groups(work.prompts, work.prompt, work.group_size, work.reply, model.vocab)
        own = [(group, sample) for group in groups[rank :: setup.placement.replicas] for sample in group.samples]
        requests = [
            Request(each.key, group.prompt_ids, Sampling(work.reply, 1.0), Stream(0, each.key, 0))
            for group, each in own
        ]
        balancer = balancer_for(setup.recipe, model, setup.layout, "cpu")
        share = balancer.shares(groups)[setup.layout.coordinates(rank).dp]
        for step in range(2):  # Adam's state exists only from the first on
            if step:
                worker.sync_weights(step)
                generate(worker.engine, requests)
            for role in ("policy", "critic"):
                if role in setup.sources:
                    worker.compute_gradients(share, "value" if role == "critic" else "reinforcement")
                    worker.apply_gradients(1e-6, role)


def peaks_agree() -> bool:
    errors = []
    with ray_launcher(RayConfig()) as launcher:
        # Ray keeps the slots of its first start, so the cases with the most ranks come first.
        for name, (config, work, settings) in sorted(CASES.items(), key=lambda case: "parallel" not in case[1][2]):
            with tempfile.TemporaryDirectory() as folder:
                step = f"train.prompts_per_step={work.prompts}", f"algorithm.group_size={work.group_size}"
                overrides = ["rollout.engine=builtin", "rollout.kv_cache_gib=2", *step, *settings.split()]
                setup = random_setup(Path(folder), config, overrides, work.length(1))
                ranks = launcher.start(Measured(setup, work), setup.placement, None)
                measured = max(ranks.dispatch([Call("peak")] * ranks.size).result())
            models = {role: source.architecture for role, source in setup.sources.items()}
            recipe = replace(setup.recipe, rollout=replace(setup.recipe.rollout, kv_cache_gib=None))
            planned = (
                Sizer(models, setup.source.lora, work, setup.dtype.itemsize, "cpu")
                .fullest(recipe, setup.placement)
                .peak
            )
            errors.append(planned / measured - 1)
            print(
                f"{name:27}planned {planned / 2**20:6.0f} MiB, measured {measured / 2**20:6.0f}: {errors[-1]:+.0%}",
                flush=True,
            )
    return max(map(abs, errors)) <= 0.2


def main() -> int:
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    return int(not peaks_agree())


if __name__ == "__main__":
    sys.exit(main())
