"""The GPU kernels without a GPU: their values in Triton's interpreter, and their code for an A100 and an H100.

The interpreter is silently wrong in bf16, so it runs only fp32.
"""

import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from unittest.mock import patch

import pytest
import torch

from rlcore.core.forest import Forest
from rlcore.kernels.cases import Attention, Gate, Logits, Norm, Rotation
from rlcore.kernels.checks import departures
from rlcore.kernels.passes import PLAIN
from tests.support.attention import ours_and_expected
from tests.support.forests import at_each_rank, random_paths

pytestmark = pytest.mark.triton


def _interpret():
    os.environ["TRITON_INTERPRET"] = "1"  # Triton reads it as each kernel is defined
    torch.use_deterministic_algorithms(True)  # empty tensors then hold NaN


@pytest.fixture(scope="module")
def interpreting():
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), _interpret) as process:
        yield lambda function, *args: process.submit(function, *args).result()


def _errors(case):
    from rlcore.kernels.gpu import FUSED

    return [(each.result, each.error.item()) for each in departures(FUSED, case, torch.float32, torch.device("cpu"))]


@pytest.mark.parametrize(
    "case",
    [
        *(Norm(width) for width in (8, 200, 5120)),
        *(Gate(300, "silu"), Gate(40, "gelu_tanh")),
        *(Rotation(6, 2, 96, True), Rotation(2, 2, 16, False), Rotation(4, 1, 256, True)),
        *(Rotation(4, 1, 256, True, unturned=192), Rotation(6, 2, 22, False, unturned=6)),
        *(Logits(4500), Logits(1280)),
    ],
    ids=str,
)
def test_a_pass_equals_its_plain_form(interpreting, case):
    errors = interpreting(_errors, case)
    assert len(errors) >= 2 and [each for each in errors if not each[1] < 1e-5] == []


def _compare_attention(table, width, depth, longest, window):
    from rlcore.kernels.gpu import attention, attention_tiles

    forest, tilings = Forest.of(random_paths(depth, depth, longest=longest)), getattr(attention, table)[width]
    with patch.object(attention, "tilings_for", lambda _: tilings), patch.object(attention_tiles, "SHORTEST_PART", 2):
        for own in (forest, at_each_rank(forest, 3)[1]):
            torch.testing.assert_close(*ours_and_expected(attention.attend, own, window, sizes=(4, 2, 24)))


@pytest.mark.parametrize(
    ("table", "width", "depth", "longest", "window"),
    [
        ("HOPPER", 128, 5, 24, None),
        ("HOPPER", 128, 2, 150, 70),
        ("HOPPER", 64, 1, 1, None),
        ("HOPPER", 64, 2, 150, 1),
        ("OTHER_GPUS", 128, 3, 50, 7),
        ("FP32", 128, 3, 24, None),
        ("FP32", 256, 2, 50, 40),
    ],
)
def test_attention_over_a_random_forest(interpreting, table, width, depth, longest, window):
    interpreting(_compare_attention, table, width, depth, longest, window)


@pytest.mark.parametrize("window", [None, 1, 90, 400])
@pytest.mark.parametrize(("own", "step"), [(128, 64), (32, 128), (16, 16)])
def test_the_jobs_cover_each_visible_pair_once_and_leave_unmasked_only_what_is_all_visible(own, step, window):
    from rlcore.kernels.gpu.attention_tiles import Tiling, work_by_keys, work_by_queries

    forest = Forest.of(random_paths(0, 4, longest=400))
    places, ends, positions = (
        torch.arange(len(forest)),
        *map(torch.from_numpy, (forest.subtree_ends, forest.positions)),
    )
    visible = (places <= places[:, None]) & (places[:, None] < ends)
    visible &= positions[:, None] - positions < (window or len(forest))
    shared = forest, Tiling(own, step, 0, 0), window
    cpu, unmasked = torch.device("cpu"), 0
    for work, wanted in [(work_by_queries(*shared, cpu), visible), (work_by_keys(*shared, 1, cpu), visible.T)]:
        covered = torch.zeros(wanted.shape, dtype=torch.int32)
        for tile, first, first_full, stop, _ in work.jobs.tolist():
            for index, partner in enumerate(work.partners[first:stop].tolist(), first):
                pair = slice(tile, tile + own), slice(partner, partner + step)
                covered[pair] += 1
                assert index < first_full or wanted[pair].sum() == own * step
            unmasked += stop - first_full
        assert covered.max() == 1 and covered[wanted].all()
    assert unmasked or window in (1, 90)


@pytest.mark.parametrize("shape", ["qwen2_5_500m", "qwen3_8b", "gemma3_1b"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=["bf16", "fp32"])
@pytest.mark.parametrize("capability", [80, 90])
def test_the_kernels_compile_without_spills(capability, dtype, shape):
    from tools.compile_kernels import SHARED_MEMORY, cases_of, compiled

    kernels = [kernel for case in cases_of([shape]) for kernel in compiled(case, dtype, capability)]
    assert len({kernel.name for kernel in kernels}) == 11
    assert [each for each in kernels if each.spilled or each.shared > SHARED_MEMORY[capability]] == []


@pytest.mark.parametrize("capability", [80, 90])
@pytest.mark.parametrize("case", [Rotation(16, 2, 256, True, unturned=192), Attention(16, 16, 192, False)], ids=str)
def test_so_do_partial_rope_and_latent_attentions_width(case, capability):
    from tools.compile_kernels import SHARED_MEMORY, compiled

    kernels = compiled(case, torch.bfloat16, capability)
    assert kernels and [each for each in kernels if each.spilled or each.shared > SHARED_MEMORY[capability]] == []


@pytest.mark.parametrize(
    "case", [Norm(896), Gate(4864, "silu"), Rotation(14, 2, 64, False), Attention(14, 2, 64, False), Logits()], ids=str
)
def test_no_length_of_a_pack_causes_another_compilation(case):
    from tools.compile_kernels import compiled

    assert compiled(case, torch.bfloat16, 90, tokens=(37, 1, 16, 42, 256)) == compiled(case, torch.bfloat16, 90)


@pytest.mark.parametrize("has_window", [False, True])
@pytest.mark.parametrize("kv_heads", [1, 8, 32])
def test_a_runs_check_has_tiles_that_are_split_and_tiles_that_are_not(kv_heads, has_window):
    from rlcore.kernels.gpu import attention
    from rlcore.kernels.gpu.attention_tiles import work_by_keys

    parts = []

    def attend(query, key, value, forest, scoring):
        for table in (attention.HOPPER, attention.OTHER_GPUS, attention.FP32):
            works = (work_by_keys(forest, each.keys, scoring.window, kv_heads, key.device) for each in table.values())
            parts.extend(work.jobs[:, 4] for work in works)
        return query + (key + value)[: len(query)]

    departures(replace(PLAIN, attend=attend), Attention(1, 1, 8, has_window), torch.float32, torch.device("cpu"))
    assert len(parts) == 18 and all(each.min() < 0 <= each.max() for each in parts)
