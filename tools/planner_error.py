"""The planner's estimates of time beside the figures that other systems have published for the same settings.

    python -m tools.planner_error

Each case names its source. The runs are not rlcore's, so an error also holds the difference between two systems.
"""

from collections.abc import Callable
from dataclasses import dataclass

from rlcore.planning.hardware import GPUS, Hardware
from rlcore.planning.option import Option
from tools.planners import planner_for


@dataclass(frozen=True)
class Case:
    source: str
    name: str
    published: float  # seconds
    shape: str
    gpus: int
    settings: str
    tokens: tuple[int, int, int]  # of a prompt, of the longest reply, and of the mean one
    gpu: str = "H100"
    memory_gib: int = 80
    seconds: Callable[[Option], float] = lambda option: option.time.step

    def estimate(self) -> float:
        planner = planner_for(self.shape, "gsm8k", self.settings.split(), *self.tokens)
        return self.seconds(planner.own_option(Hardware(self.gpus, self.memory_gib, gpu=GPUS[self.gpu])))


def _layout(tp: int, cp: int, ep: int, pp: int, engine_tp: int) -> str:
    trainer = f"parallel.tp={tp} parallel.cp={cp} parallel.ep={ep} parallel.pp={pp}"
    return f"{trainer} parallel.sequence_parallel={tp > 1} rollout.tp={engine_tp}"


def _batch(prompts: int, group: int, minibatches: int = 1) -> str:
    return f"train.prompts_per_step={prompts} algorithm.group_size={group} train.minibatches={minibatches}"


def _nemo(name: str, seconds: float, shape: str, gpus: int, settings: str, limit: int, mean: int) -> Case:
    """From docs/about/performance-summary.md, and the recipes that it names. A prompt is taken to have 100 tokens."""
    colocated = "train.offload=true rollout.vllm.gpu_memory_utilization=0.6"
    separate = "rollout.placement=separate rollout.max_staleness=1 rollout.vllm.gpu_memory_utilization=0.8"
    common = f"{separate if 'asynchronous' in name else colocated} algorithm.kl_coef=0.01 rollout.max_batch_size=1024"
    common += f" train.max_tokens_per_microbatch={limit}"
    tokens = 100, limit - 100, mean
    return Case("NeMo-RL", f"{name}, {gpus} GPUs", seconds, shape, gpus, f"{common} {settings}", tokens)


def _prime(name: str, seconds: float, shape: str, gpus: int, tokens: int) -> Case:
    """From benchmarks/results/BENCHMARKS.md: one sequence on each GPU, with recompute."""
    settings = f"algorithm.name=reinforce_pp algorithm.whiten=false {_batch(gpus, 1)} train.recompute=true"
    settings += f" parallel.shard_parameters={gpus > 1} model.config_overrides.max_position_embeddings=262144"
    lengths = 1, tokens - 1, tokens - 1
    return Case("prime-rl", name, seconds, shape, gpus, settings, lengths, seconds=lambda option: option.time.update)


def _miles(name: str, seconds: float, shape: str, gpus: int, layout: str, engine_tp: int) -> Case:
    """From docs/advanced/p2p-weight-transfer.md, over RDMA. Trainer and engines have half of the GPUs each."""
    settings = f"{layout} rollout.ep={engine_tp} rollout.placement=separate"
    return Case("miles", name, seconds, shape, gpus, settings, (1, 1, 1), seconds=lambda option: option.time.sync)


_30B, _32B, _235B, _V3, _8B = "qwen3_30b_a3b", "qwen3_32b", "qwen3_235b_a22b", "deepseek_v3", "llama3_8b"
_WIDE, _DEEP = _batch(64, 32, 4), f"{_batch(16, 32)} train.recompute=true"
_DEEPSEEK = f"{_batch(32, 16)} train.recompute=true {_layout(1, 1, 16, 16, 32)}"
_VERL = f"{_batch(96, 8, 3)} {_layout(8, 1, 8, 12, 32)} algorithm.kl_coef=0.001 train.recompute=true train.offload=true"
_VERL += " optim.offload=true train.max_tokens_per_microbatch=11680"
CASES = [
    # Release 0.6.
    _nemo("Qwen3-30B-A3B", 192, _30B, 32, f"{_WIDE} {_layout(1, 1, 8, 1, 2)}", 4096, 3203),
    _nemo("Qwen3-30B-A3B, asynchronous", 152, _30B, 32, f"{_WIDE} {_layout(1, 1, 8, 2, 2)}", 4096, 3201),
    _nemo("Qwen3-235B-A22B", 395, _235B, 128, f"{_DEEP} {_layout(2, 2, 16, 8, 16)}", 8192, 5698),
    _nemo("Qwen3-235B-A22B", 312, _235B, 256, f"{_DEEP} {_layout(2, 2, 16, 8, 16)}", 8192, 5713),
    _nemo("Qwen3-235B-A22B, asynchronous", 231, _235B, 256, f"{_DEEP} {_layout(4, 1, 16, 8, 8)}", 8192, 5721),
    _nemo("DeepSeek-V3", 134, _V3, 256, _DEEPSEEK, 1536, 701),
    _nemo("DeepSeek-V3, asynchronous", 64.1, _V3, 512, _DEEPSEEK, 1536, 710),
    # Release 0.5, which has dense models too.
    _nemo("Qwen3-32B", 376, _32B, 32, f"{_WIDE} {_layout(4, 1, 1, 4, 4)}", 4096, 3251),
    _nemo("Qwen3-32B, asynchronous", 200, _32B, 64, f"{_WIDE} {_layout(4, 1, 1, 4, 4)}", 4096, 3252),
    _nemo("Llama-3.1-8B", 92.8, _8B, 16, f"{_WIDE} {_layout(1, 1, 1, 2, 1)} train.recompute=true", 4096, 1019),
    # From docs/perf/dpsk.md and its script, which runs vLLM without CUDA graphs.
    Case("verl", "DeepSeek-V3, 96 H20", 1700, _V3, 96, _VERL, (100, 8192, 1960), "H20", 96),
    _prime("the update of Qwen3-0.6B at 16k tokens, 1 GPU", 1.38, "qwen3_600m", 1, 16_384),
    _prime("the update of Qwen3-4B at 64k tokens, 8 GPUs", 18.10, "qwen3_4b", 8, 65_536),
    _miles("the sync of Qwen3-30B-A3B", 2.16, _30B, 32, _layout(4, 1, 8, 1, 8), 8),
    _miles("the sync of Qwen3-235B-A22B", 3.16, _235B, 128, _layout(4, 2, 16, 4, 32), 32),
]


def table() -> str:
    """As docs/planning.md has it."""
    lines = ["| System | Run | Published seconds | Estimated | Error |", "|---|---|---|---|---|"]
    for case in CASES:
        estimate = case.estimate()
        error = estimate / case.published - 1
        lines.append(f"| {case.source} | {case.name} | {case.published:,.4g} | {estimate:,.3g} | {error:+.0%} |")
    return "\n".join(lines)


if __name__ == "__main__":
    print(table())
