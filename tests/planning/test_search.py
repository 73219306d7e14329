"""Which layouts `rlcore plan` finds, and what it says of the recipe's own."""

import json
import re
from functools import cache
from itertools import product

import pytest

from rlcore.cli.main import main
from rlcore.core.errors import UserError
from rlcore.planning.hardware import GIB, Hardware
from rlcore.planning.option import Fit, evaluate
from tools.planners import planner_for
from tools.shapes import SHAPES

# Qwen3-30B-A3B with DAPO's replies of 20,480 tokens: 4,096 of them in a step.
DAPO = ["parallel.tp=4", "parallel.pp=1", "parallel.ep=8", "train.prompts_per_step=256"]
LONG = "model.config_overrides.max_position_embeddings=262144"


@pytest.fixture
def run_plan(tmp_path, capsys, monkeypatch):
    """The status, and all that was printed."""
    monkeypatch.setattr("signal.signal", lambda *_: None)

    def run(shape, arguments):
        (tmp_path / "config.json").write_text(json.dumps(SHAPES[shape]))
        recipe, *rest = arguments.split()
        status = main(["plan", recipe, f"model.path={tmp_path}", *rest, "--memory=80"])
        return status, "".join(capsys.readouterr())

    return run


@cache
def dapo_plan():
    return planner_for("qwen3_30b_a3b", "dapo_math", DAPO).plan(Hardware(32, 80), 12)


def test_it_recommends_no_layout_that_starves_the_engines():
    plan = dapo_plan()
    assert plan.own.fits and 750 < plan.own.in_flight < 900
    assert plan.best.in_flight >= plan.own.in_flight and plan.best.time.step < plan.own.time.step
    # The fastest update leaves its state on the GPUs, and so little room for the cache.
    starved = ["parallel.tp=1", "parallel.sequence_parallel=false", "parallel.ep=32", "train.offload=false"]
    starved = planner_for("qwen3_30b_a3b", "dapo_math", [*DAPO, *starved, "rollout.tp=2", "rollout.kv_cache_gib=18.2"])
    option = starved.own_option(Hardware(32, 80))
    assert 250 < option.in_flight < 350 and option.time.step > 1.2 * plan.best.time.step


def test_the_rows_differ_in_what_they_leave_and_are_sorted_by_time():
    found = dapo_plan().found
    assert len({round(each.headroom / GIB) for each in found}) >= 4
    assert [each.time.step for each in found] == sorted(each.time.step for each in found)


def test_the_overrides_of_each_row_give_that_row():
    planner = planner_for("qwen3_30b_a3b", "dapo_math", DAPO)
    for option in dapo_plan().found[::3]:
        again = planner_for("qwen3_30b_a3b", "dapo_math", [*DAPO, *planner.overrides(option)])
        own = again.own_option(Hardware(32, 80))
        assert (own.placement, own.fit, own.headroom) == (option.placement, Fit.YES, option.headroom)
        assert own.time.step == pytest.approx(option.time.step, rel=0.005)


def test_the_recipes_own_layout_comes_first_even_if_it_does_not_fit(run_plan):
    status, output = run_plan("qwen3_8b", "gsm8k parallel.pp=2 rollout.max_new_tokens=30000 --devices=8")
    first, second = re.findall(r"^ (recipe|\d+) +(\d) .*?(\S+) *$", output, re.MULTILINE)[:2]
    assert (status, first, second[::2]) == (0, ("recipe", "1", "no"), ("1", "yes"))
    assert re.search(r"^ recipe .* -\d+\.\d ", output, re.MULTILINE), "its headroom is negative"


def test_it_says_why_the_recipes_own_layout_cannot_run(run_plan):
    status, output = run_plan("qwen3_600m", "gsm8k parallel.pp=4 --devices=2")
    assert status == 0 and re.search(r"own layout cannot run here: .* needs 4 GPU", output)


def test_the_recipes_own_engines_get_the_cache_of_a_run():
    def cache_gib(*settings):
        return planner_for("qwen3_4b", "gsm8k", settings).own_option(Hardware(2, 80)).memory.kv_cache / GIB

    assert cache_gib("rollout.engine=builtin") == 2 and cache_gib("rollout.kv_cache_gib=7") == 7
    assert cache_gib("train.offload=true") - cache_gib() == pytest.approx((0.8 - 0.4) * 80)


def test_it_misses_no_faster_layout():
    """The search skips most combinations. Here all are evaluated."""
    planner = planner_for("qwen3_8b", "gsm8k", ["rollout.max_new_tokens=16000", "rollout.max_batch_size=1024"])
    timer, ranks = planner.timer(Hardware(4, 80)), []
    splits = [each for each in product((1, 2, 4), repeat=3) if each[0] * each[1] * each[2] <= 4]
    switches = product((False, "selective", True), *[(False, True)] * 3, (1, 2, 4))
    for (tp, cp, pp), (recompute, offload, host, shard, engine) in product(splits, list(switches)):
        values = {"parallel.tp": tp, "parallel.cp": cp, "parallel.pp": pp, "parallel.sequence_parallel": tp > 1}
        values |= {"train.recompute": recompute, "train.offload": offload, "optim.offload": host, "rollout.tp": engine}
        if tp * pp < 4 or not shard:
            ranks.append(
                evaluate(planner.recipe.with_values(values | {"parallel.shard_parameters": shard}), timer).rank
            )
    best = planner.plan(Hardware(4, 80), 1).found[0].rank
    assert best.fit == min(ranks).fit and best.cost <= 1.001 * min(ranks).cost


@pytest.mark.parametrize(
    ("shape", "gpus", "settings", "needed"),
    [
        ("qwen2_5_7b", 1, [], "optim.offload=true"),
        ("qwen3_8b", 2, [LONG, "rollout.max_new_tokens=100000"], "train.recompute=true"),
        ("qwen2_5_7b", 16, [LONG, "rollout.max_new_tokens=260000", "train.prompts_per_step=1"], "parallel.cp="),
        ("qwen3_32b", 8, ["model.implementation=transformers"], "parallel.shard_parameters=true"),
        ("deepseek_v3", 64, [], "rollout.tp=32"),
        ("qwen3_8b", 8, ["rollout.placement=separate", "rollout.max_staleness=2"], "rollout.replicas="),
    ],
)
def test_it_finds_the_setting_that_a_job_needs(shape, gpus, settings, needed):
    planner = planner_for(shape, "gsm8k", settings)
    best = planner.plan(Hardware(gpus, 80), 1).found[0]
    assert best.fits and best.placement.size == gpus
    assert needed in " ".join(planner.overrides(best))


def test_it_tries_tp_beyond_the_kv_heads_selective_recompute_and_whole_experts():
    found = planner_for("gemma3_1b", "gsm8k", ["rollout.max_new_tokens=24000"]).plan(Hardware(4, 40), 99).found
    assert {each.placement.layout.tp for each in found} == {1, 2, 4}
    assert "selective" in {each.recipe.train.recompute for each in found}
    # Here a slice of an expert would have 24 channels at TP 32.
    settings = ["rollout.max_new_tokens=500", "model.dtype=float32"]
    rollout = planner_for("qwen3_30b_a3b", "gsm8k", settings).plan(Hardware(32, 12), 1).found[0].recipe.rollout
    assert rollout.ep == rollout.tp > 8


def test_an_asynchronous_run_gets_no_needless_saving_even_if_generation_hides_it():
    settings = ["rollout.placement=separate", "rollout.max_staleness=4", "rollout.max_new_tokens=30000"]
    best = planner_for("qwen3_600m", "gsm8k", [*settings, "algorithm.name=dapo"]).plan(Hardware(4, 141), 1).best
    assert best.time.generate > best.time.update and not best.recipe.optim.offload
    assert not best.placement.layout.shard_parameters


def test_a_small_host_rules_layouts_out(run_plan):
    status, output = run_plan("qwen2_5_7b", "gsm8k --devices=1 --host-memory=64")
    assert status == 2 and "need 85 GiB of a node's memory" in output
    assert planner_for("qwen3_8b", "gsm8k", []).plan(Hardware(4, 80, host_memory_gib=1), 1).best.host_memory == 0


@pytest.mark.parametrize(
    ("settings", "lengths", "message"),
    [
        (["rollout.max_new_tokens=65536"], (), "rollout.max_new_tokens=65536 leaves no room .* context of 40,960"),
        ([], (None, 50_000), "--reply-tokens=50000 leaves no room"),
        (["rollout.max_new_tokens=20000"], (30_000,), "no room for a prompt of 30,000 tokens"),
        ([], (None, None, 321), "--mean-reply-tokens=321 exceeds"),
    ],
)
def test_replies_that_exceed_the_context_are_refused(settings, lengths, message):
    with pytest.raises(UserError, match=message):
        planner_for("qwen3_8b", "gsm8k", settings, *lengths)


def test_it_says_where_the_context_shortens_a_prompt_or_an_episode(run_plan):
    _, output = run_plan("qwen3_600m", "gsm8k rollout.max_new_tokens=40000 data.max_prompt_tokens=2000 --devices=1")
    assert "960 tokens x 8 replies of up to 40,000" in output and "prompts of at most 960 tokens, not 2,000" in output
    episodes = ["workflow.name=calculator", "workflow.max_tokens=99999"]
    planner = planner_for("qwen3_600m", "gsm8k", [*episodes, "data.max_prompt_tokens=960"])
    assert planner.sizer.work.reply == 40_000 and "at most 40,000 tokens after a prompt, not 99,999" in planner.note


def test_an_unknown_gpu_is_refused(run_plan):
    status, output = run_plan("tiny", "gsm8k --devices=1 --gpu=GTX")
    assert status == 2 and "name the most similar of A100" in output
