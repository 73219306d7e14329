"""The models and layouts of `rlcore selftest`."""

import math
from dataclasses import replace
from typing import Any, NamedTuple

from rlcore.cluster.placement import Devices
from rlcore.config.schema.models import ParallelConfig

Config = dict[str, Any]  # a model's config.json

FAMILIES = {"qwen3": "Qwen3", "gemma3_text": "Gemma 3", "qwen3_moe": "Qwen3-MoE"}
_RANKS_ON_CPUS = 2  # under Ray; the fewest with which TP, PP, DP and EP all do something


class Case(NamedTuple):
    family: str
    parallel: ParallelConfig
    obstacle: str | None = None  # why the devices cannot hold it
    recompute: bool | str = False

    def __str__(self) -> str:
        sizes = {name.upper(): getattr(self.parallel, name) or 1 for name in ("tp", "cp", "pp", "vpp", "dp", "ep")}
        layout = " x ".join(f"{name}{size}" for name, size in sizes.items() if size > 1)
        extras = ["sharded"] * self.parallel.shard_parameters + ["recompute"] * bool(self.recompute)
        return ", ".join([FAMILIES[self.family], layout or "one rank", *extras])


def cases_for(devices: Devices, given: ParallelConfig) -> list[Case]:
    """The first three cases always fit, and have one family each. DP fills the devices that a layout leaves."""
    own_layout = replace(given, dp=None, threads=None) != ParallelConfig()
    if own_layout:
        dense = replace(given, ep=1, expert_tp=1, dp=given.dp or _ranks(devices, given) // given.ranks_per_dp or 1)
        return [Case(family, replace(given, dp=dense.dp) if "moe" in family else dense) for family in FAMILIES]
    ranks = given.dp or _ranks(devices, given)
    node = math.gcd(ranks, *devices.per_node or ()) if devices.kind == "cuda" or devices.are_processes else ranks

    def case(family: str, **degrees: Any) -> Case:
        parallel = replace(given, dp=None, sequence_parallel=degrees.get("tp", 1) > 1, **degrees)
        needed = parallel.ranks_per_dp * parallel.dp_step
        if ranks % needed:
            return Case(family, parallel, f"needs a multiple of {needed} ranks")
        if node % parallel.tp:
            return Case(family, parallel, f"needs a multiple of {parallel.tp} ranks on each node")
        return Case(family, replace(parallel, dp=ranks // parallel.ranks_per_dp))

    split = [case("gemma3_text", tp=2), case("qwen3_moe", ep=2)]
    cases = [case("qwen3"), *(case(each.family) if each.obstacle else each for each in split)]
    cases += [each for each in split if each.obstacle]
    cases += [case("qwen3", pp=2, vpp=2), case("qwen3_moe", tp=2, pp=2, ep=2)]
    cases += [case("gemma3_text", cp=2)._replace(recompute="selective")]
    cases += [case("qwen3_moe", shard_parameters=True)._replace(recompute=True)]
    return cases + [case("qwen3", tp=math.gcd(node, 8))] * (node % 4 == 0)


def _ranks(devices: Devices, given: ParallelConfig) -> int:
    if devices.kind == "cuda" or devices.are_processes:
        return devices.count
    return max(_RANKS_ON_CPUS, given.ranks_per_dp * given.dp_step)


def tiny_model(case: Case, dtype: str, vocab: int, engine_tp: int = 1) -> Config:
    """Just large enough for the layout, with sizes that every engine's kernels take."""
    parallel = case.parallel
    kv_heads, layers = math.lcm(2, parallel.tp, parallel.expert_tp, engine_tp), max(4, parallel.pp * parallel.vpp)
    config = _decoder(
        case.family, math.lcm(128, 2 * kv_heads), 96 * kv_heads, layers, 2 * kv_heads, kv_heads, 32, vocab
    )
    if case.family == "gemma3_text":  # like Gemma 3 1B, it has wide heads, and so few KV heads that TP2 replicates them
        kinds = [("sliding_attention", "full_attention")[layer % 2] for layer in range(layers)]
        heads = {"head_dim": 256, "query_pre_attn_scalar": 256, "num_key_value_heads": kv_heads // 2}
        return config | heads | {"sliding_window": 24, "layer_types": kinds}  # a window is shorter than a prompt
    if case.family == "qwen3_moe":
        count = math.lcm(4, parallel.ep, engine_tp)
        # Rounding to bf16 changes which experts win, and that would drown every other error. So there all of them win.
        experts = {"num_experts": count, "num_experts_per_tok": 2 if dtype == "float32" else count}
        return config | experts | {"moe_intermediate_size": 32 * kv_heads, "norm_topk_prob": True}
    return config


def real_widths(family: str) -> Config:
    """Two layers of Qwen3-0.6B, or of Gemma 3 1B: one with a window, and one without."""
    if family == "qwen3":
        return _decoder(family, 1024, 3072, 2, 16, 8, 128, 151_936)
    windows = {"sliding_window": 512, "layer_types": ["sliding_attention", "full_attention"]}
    return _decoder(family, 1152, 6912, 2, 4, 1, 256, 262_144) | windows


def case_to_time(case: Case, device_kind: str) -> Case:
    """The timed model's sizes are fixed. If the layout does not divide them, the same ranks run as pure DP."""
    parallel, (_, smallest) = case.parallel, model_to_time(1 if device_kind == "cuda" else None)
    if smallest["num_key_value_heads"] % parallel.tp or parallel.pp * parallel.vpp > smallest["num_hidden_layers"]:
        ranks = parallel.ranks_per_dp * (parallel.dp or 1)
        return Case(case.family, ParallelConfig(dp=ranks, threads=parallel.threads))
    return case


def model_to_time(memory_gib: float | None) -> tuple[str, Config]:
    """A description and a config, for a GPU with that much memory, or for a CPU."""
    if memory_gib is None:
        return "4M parameters", _decoder("qwen3", 256, 768, 4, 4, 2, 64, 4096)
    layers = 28 if memory_gib > 22 else 4
    return f"Qwen3-0.6B{', 4 layers' * (layers == 4)}", _decoder("qwen3", 1024, 3072, layers, 16, 8, 128, 151_936)


def _decoder(
    family: str, hidden: int, ffn: int, layers: int, heads: int, kv_heads: int, head_dim: int, vocab: int
) -> Config:
    return {
        "model_type": family,
        "hidden_size": hidden,
        "intermediate_size": ffn,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "head_dim": head_dim,
        "vocab_size": vocab,
        "max_position_embeddings": 4096,
        "tie_word_embeddings": family != "qwen3_moe",
        "eos_token_id": 0,
    }
