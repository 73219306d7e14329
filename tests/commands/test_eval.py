"""`rlcore eval`."""

import json
from collections import Counter
from statistics import fmean

import pytest
import torch

from rlcore.commands.evaluate import Target, evaluate
from rlcore.core.errors import UserError
from tests.support import oracle, tiny
from tests.support.runs import as_under_torchrun, read_jsonl, rlcore, train_in_pool, write_jsonl


def evaluated(pool, target, output, overrides="", checkpoints=()):
    pool.run(as_under_torchrun, evaluate, Target.of(str(target), overrides.split()), checkpoints, str(output))
    return json.loads((output / "results.json").read_text())["models"]


def assert_as_in_the_run(results, run, steps):
    rows = read_jsonl(run / "metrics.jsonl")
    assert list(results) == list(steps)
    for label, step in steps.items():
        expected = {name[13:]: value for name, value in rows[step].items() if name.startswith("eval/heldout/")}
        assert results[label]["sets"]["heldout"]["metrics"] == pytest.approx(expected, rel=oracle.TOLERANCE)
    assert len({json.dumps(own["sets"]) for own in results.values()}) == len(steps), "stale weights would not show"


@pytest.fixture(scope="module")
def run(cpu_ranks, tiny_recipe, tmp_path_factory):
    settings = "eval.every=1 eval.preset=standard eval.passes=2 checkpoint.every=1 optim.lr=1e-2"
    return train_in_pool(cpu_ranks(1), tiny_recipe, tmp_path_factory.mktemp("run"), settings)


def test_checkpoints_side_by_side_equal_the_runs_own_evaluations(run, tmp_path):
    result = rlcore("eval", run, "--checkpoint", "start,all", "--output", tmp_path, "parallel.pp=2")
    results = json.loads((tmp_path / "results.json").read_text())["models"]
    assert_as_in_the_run(results, run, {"start": 0, "step_2": 2, "step_3": 3})
    lines = [line.split() for line in result.stdout.splitlines() if line.lstrip().startswith("heldout")]
    for line, (label, own) in zip(lines, results.items(), strict=True):
        assert line[1:3] == [label, "13"] and f"{own['sets']['heldout']['metrics']['reward']:.3f}" in line
    assert "evaluating step_2 on heldout  100% done" in result.stdout and "reward.pass_score" in result.stdout
    assert not list(run.glob("checkpoints/*/keep"))


@pytest.mark.parametrize(
    ("target", "label", "step"), [(".", "final", 3), ("final", "final", 3), ("checkpoints/step_2", "step_2", 2)]
)
def test_a_run_or_one_checkpoint(cpu_ranks, run, tmp_path, target, label, step):
    assert_as_in_the_run(evaluated(cpu_ranks(1), run / target, tmp_path), run, {label: step})


def test_dpo_with_lora_keeps_the_starting_model_as_its_reference(cpu_ranks, supervised_recipe, tmp_path):
    run = train_in_pool(cpu_ranks(1), supervised_recipe, tmp_path / "run", "algorithm.name=dpo model.lora.rank=4")
    assert_as_in_the_run(
        evaluated(cpu_ranks(1), run, tmp_path / "out", checkpoints=["3,start"]), run, {"step_3": 3, "start": 0}
    )


def test_greedy_replies_are_those_of_transformers_and_each_row_counts_once(ranks, tiny_model, tiny_recipe, tmp_path):
    rows = (
        f"data.path={tiny_recipe.parent}/heldout.jsonl model.dtype=float32 rollout.max_new_tokens=9 reward.name=exact"
    )
    alone, split = (evaluated(ranks(dp), tiny_model, tmp_path / str(dp), rows) for dp in (1, 2))
    samples, model = read_jsonl(tmp_path / f"2/samples/{tiny_model.name}/data.jsonl"), oracle.load(tiny_model)
    assert alone == split and [sample["answer"] for sample in samples] == list(range(13))
    for sample in samples:
        prompt = torch.tensor([sample["prompt_ids"]])
        ids = model.generate(prompt, do_sample=False, max_new_tokens=9, eos_token_id=[tiny.EOS, tiny.TURN_END])
        assert sample["response_ids"] == ids[0, prompt.shape[1] :].tolist()


def test_sets_with_their_own_workflow_and_sampling_by_source_and_problem(cpu_ranks, tiny_recipe, tmp_path):
    rows = [{"prompt": "ab"[n % 2], "answer": list("0123456789abcdef"), "data_source": f"[s{n % 2}]"} for n in range(6)]
    file = write_jsonl(tmp_path / "rows.jsonl", rows)
    (tmp_path / "mine.py").write_text(
        "async def flow(e):\n  await e.generate(); e.add_text('!'); await e.generate(); return 2"
    )
    one = (
        f"{{path: {file}, preset: liberal, passes: 8, max_new_tokens: 1, reply_format: boxed, reward: {{name: exact}}}}"
    )
    two = f"{{path: {file}, max_rows: 1, workflow: {{name: '{tmp_path}/mine.py:flow'}}}}"
    target = Target.of(str(tiny_recipe), ["eval.sets={}", f"eval.sets.one={one}", f"eval.sets.two={two}"])
    cpu_ranks(2).run(as_under_torchrun, evaluate, target, [], str(tmp_path / "out"))
    ((label, result),) = json.loads((tmp_path / "out/results.json").read_text())["models"].items()
    one, two, samples = *result["sets"].values(), read_jsonl(tmp_path / f"out/samples/{label}/one.jsonl")

    assert Counter(sample["where"] for sample in samples) == {f"{file}, line {line}": 8 for line in range(1, 7)}
    right = {
        source: [each["response"] in rows[0]["answer"] for each in samples if each["source"] == source]
        for source in ("[s0]", "[s1]")
    }
    assert {source: own["accuracy"] for source, own in one["sources"].items()} == {
        key: fmean(own) for key, own in right.items()
    }
    metrics = one["metrics"]
    assert (metrics["rows"], metrics["problems"], metrics["format_accuracy"]) == (6, 2, 0)
    assert [name for name in metrics if "@" in name] == [f"pass@{k}" for k in (1, 2, 4, 8, 16, 24)]
    assert metrics["pass@1"] == pytest.approx(metrics["accuracy"]) and metrics["pass@24"] == fmean(
        map(max, right.values())
    )
    assert 0 < metrics["accuracy_low"] < metrics["accuracy"] <= metrics["partial_accuracy"] < 1
    assert {name: two["metrics"][name] for name in ("reward", "turns", "reward_low")} == {
        "reward": 2,
        "turns": 2,
        "reward_low": None,
    }


def test_each_held_out_row_is_an_environment_that_training_never_saw(cpu_ranks, tiny_recipe, tmp_path):
    file = write_jsonl(tmp_path / "rows.jsonl", 4 * [{"prompt": "play"}])
    (tmp_path / "mine.py").write_text("async def flow(e):\n  await e.generate(); return e.seed % 10007")
    sets = f"data.path={file} eval.sets.heldout.path={file} train.steps=1"
    settings = f"{sets} reward.name=null workflow.name={tmp_path}/mine.py:flow"
    run = train_in_pool(cpu_ranks(1), tiny_recipe, tmp_path / "run", settings)
    (result,) = evaluated(cpu_ranks(1), run, tmp_path / "out").values()
    trained, held_out = (
        {sample["reward"] for sample in read_jsonl(next(folder.rglob("samples/**/*.jsonl")))}
        for folder in (run, tmp_path / "out")
    )
    assert len(held_out) == result["sets"]["heldout"]["metrics"]["problems"] == 4 and trained.isdisjoint(held_out)


def test_a_reward_sees_the_step_of_each_checkpoint(cpu_ranks, run, tmp_path):
    source = "def score(completions, trainer_state): return [trainer_state.global_step] * len(completions)"
    (tmp_path / "mine.py").write_text(source)
    reward = f"reward.name={tmp_path}/mine.py:score"
    results = evaluated(cpu_ranks(1), run, tmp_path / "out", reward, ["final,start,2"])
    assert [own["sets"]["heldout"]["metrics"]["reward"] for own in results.values()] == [3, 0, 2]


def test_bad_input(run, tiny_model, tmp_path):
    other = tiny.save_model(tmp_path / "other", num_hidden_layers=2)
    for checkpoints, output, message in [
        (["1"], "new", "no checkpoint '1'; choose from start, 2, 3, final, all"),
        (["3", str(other)], "new", "has another architecture than"),
        ([], "other", "already exists"),
    ]:
        with pytest.raises(UserError, match=message):
            evaluate(Target.of(str(run), []), checkpoints, str(tmp_path / output))
    assert not (tmp_path / "new").exists()
