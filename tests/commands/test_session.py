"""`rlcore.session`, as a researcher's loop uses it."""

import io
import re
import subprocess
import sys
from contextlib import redirect_stderr
from pathlib import Path

import numpy as np
import pytest

import rlcore
from rlcore.cluster.launch import dismiss_followers
from tests.support import oracle
from tests.support.cases import in_accept
from tests.support.runs import (
    ASYNCHRONOUS,
    command,
    environment,
    read_jsonl,
    saved_steps,
    train_in_pool,
    weights_of,
)

(GRPO,) = re.findall(r"```python\n(.*?)```", (Path(__file__).parents[2] / "docs/own-loop.md").read_text(), re.DOTALL)
NO_EVALUATION = {"eval.sets": {}}


@pytest.mark.parametrize(
    ("launcher", "ranks", "layout"),
    [
        ("ray", 1, ""),
        in_accept("torchrun", 1, ""),
        in_accept("ray", 4, "parallel.tp=2 parallel.pp=2"),
        ("torchrun", 4, "parallel.tp=2 parallel.pp=2"),
    ],
)
def test_the_manuals_loop_gives_the_weights_of_train(cpu_ranks, tiny_recipe, tmp_path, launcher, ranks, layout):
    assert len(GRPO.splitlines()) < 30
    (tmp_path / "program.py").write_text(GRPO + "print('only once')\n")
    python = command(ranks=ranks)[:-2] if launcher == "torchrun" else [sys.executable]
    words = [*python, "program.py", tiny_recipe, *layout.split(), "run.dir=own"]
    result = subprocess.run(words, cwd=tmp_path, env=environment(), capture_output=True, text=True)
    assert (result.returncode, result.stdout.count("only once")) == (0, 1), result.stdout + result.stderr
    expected = train_in_pool(cpu_ranks(ranks), tiny_recipe, tmp_path / "train", f"{layout} eval.sets={{}}")
    assert weights_of(tmp_path / "own") == weights_of(expected) and saved_steps(tmp_path / "own") == [3]


def test_under_torchrun_rank_0_may_go_on_to_other_runs(tiny_recipe, tmp_path):
    program = """
import rlcore, sys
settings = {"run.dir": "run", "eval.sets": {}, "train.steps": 2}
with rlcore.session(sys.argv[1], settings) as s:
    s.forward_backward(s.batch(s.generate()))
    s.step()
print("finished:", rlcore.train(sys.argv[1], settings).finished)
for folder in ("run", "second", "third"):
    try:
        with rlcore.session(sys.argv[1], settings | {"run.dir": folder}):
            raise ValueError("mine")
    except (rlcore.UserError, rlcore.RunError) as error:
        print("caught:", error, flush=True)
"""
    (tmp_path / "program.py").write_text(program)
    words = [*command(ranks=2)[:-2], "program.py", tiny_recipe]
    result = subprocess.run(words, cwd=tmp_path, env=environment(), capture_output=True, text=True)
    assert result.stdout.count("finished: True") == 1, result.stdout + result.stderr
    assert "resume  after step 1" in result.stdout
    finished, _, lost = re.findall("caught: (.*)", result.stdout)
    assert "is finished" in finished and "ValueError: mine" in result.stdout and "the other ranks cannot go on" in lost


def test_under_torchrun_all_ranks_end_quietly_after_a_stop(tiny_recipe, tmp_path):
    program = """
import os, rlcore, signal, sys
try:
    with rlcore.session(sys.argv[1], {"run.dir": "run", "eval.sets": {}}) as s:
        s.forward_backward(s.batch(s.generate()))
        s.step()
        os.kill(os.getpid(), signal.SIGINT)
        s.generate()
except KeyboardInterrupt:
    pass
"""
    (tmp_path / "program.py").write_text(program)
    words = ["env", "--default-signal=INT", *command(ranks=2)[:-2], "program.py", tiny_recipe]
    result = subprocess.run(words, cwd=tmp_path, env=environment(), capture_output=True, text=True)
    assert result.returncode == 0 and "Traceback" not in result.stderr, result.stderr
    assert saved_steps(tmp_path / "run") == [1]


def test_an_asynchronous_step_that_does_not_generate_is_refused(tiny_recipe, tmp_path):
    program = """
import rlcore, sys
with rlcore.session(sys.argv[1], sys.argv[2:]) as s:
    groups = s.generate()
    for _ in s.steps:
        s.forward_backward(s.batch(groups))
        s.step()
"""
    (tmp_path / "program.py").write_text(program)
    words = [sys.executable, "program.py", tiny_recipe, *ASYNCHRONOUS.split()]
    result = subprocess.run(words, cwd=tmp_path, env=environment(), capture_output=True, text=True)
    assert "each step must begin with generate(), but step 2 did not" in result.stderr


@pytest.fixture
def in_session(cpu_ranks, tiny_recipe, tmp_path):
    """Calls `function(session)` on a lone rank, and returns its result."""
    return lambda function, **settings: cpu_ranks(1).run(
        _in_session, function, tiny_recipe, {"run.dir": tmp_path / "run", **NO_EVALUATION, **settings}
    )[0]


def _in_session(function, recipe, settings):
    try:
        with rlcore.session(recipe, settings) as s:
            return function(s)
    finally:
        dismiss_followers()  # as the end of the program would


def _logprobs_before_and_after(s):
    groups = s.generate(prompts=2)
    before = s.logprobs(groups)
    s.forward_backward(s.batch(groups, [[np.ones_like(each) for each in own] for own in before]))
    s.step(lr=1e-4)
    s.save(s.run_dir / "exported")
    return groups, before, s.logprobs(groups), s.logprobs(groups, "reference")


def test_logprobs_are_those_of_transformers_before_and_after_a_step(in_session, tiny_model, tmp_path):
    groups, before, after, reference = in_session(_logprobs_before_and_after, **{"algorithm.kl_coef": 0.1})
    for folder, actual in [(tiny_model, before), (tmp_path / "run/exported", after), (tiny_model, reference)]:
        model = oracle.load(folder)
        for group, own in zip(groups, actual, strict=True):
            for sample, logprobs in zip(group.samples, own, strict=True):
                expected, _ = oracle.token_logprobs(model, group.prompt_ids, sample.trajectory.ids)
                oracle.assert_close(logprobs, expected.detach().numpy(), str(folder))
    assert len(groups) == 2 and np.concatenate(after[0]).sum() > np.concatenate(before[0]).sum() + 1
    assert read_jsonl(tmp_path / "run/metrics.jsonl")[0]["actor/lr"] == 1e-4


def _filter_and_replay(s):
    kept = [s.generate()[0], s.generate()[0]]
    for uses in (1, 2):
        batch = s.batch(kept)
        for minibatch in (batch[:1], batch[1:]):
            s.forward_backward(minibatch)
            s.step()
        yield s.finish_step({"mine/uses": uses})


def _all_steps(s):
    return list(_filter_and_replay(s)), s.steps


def test_a_loop_may_sample_twice_train_on_older_groups_and_leave_early(in_session, tmp_path):
    (first, second), left = in_session(_all_steps)
    assert (first["buffer/max_staleness"], second["buffer/max_staleness"], list(left)) == (0, 1, [3])
    assert 1 < first["actor/logprob_error"] < 1.001 and "actor/logprob_error" not in second
    assert [row["mine/uses"] for row in read_jsonl(tmp_path / "run/metrics.jsonl")] == [1, 2]
    rewards = [each["reward"] for each in read_jsonl(tmp_path / "run/samples/step_1.jsonl")]
    assert len(rewards) == 40 and first["rollout/reward"] == pytest.approx(np.mean(rewards))
    assert saved_steps(tmp_path / "run") == [2] and not (tmp_path / "run/final").exists()


def _own_advantages(s):
    with pytest.raises(rlcore.UserError) as error:
        s.batch(s.generate(prompts=1), [[1.0] * 4])
    return str(error.value)


def test_advantages_that_would_switch_the_recipes_keys_off_are_refused(in_session):
    settings = {"algorithm.kl_in": "reward", "algorithm.kl_coef": 0.1, "algorithm.whiten": True}
    assert "algorithm.kl_in=reward, algorithm.whiten=true would not" in in_session(_own_advantages, **settings)


def _careless_loop(recipe, settings):
    with redirect_stderr(io.StringIO()) as said, rlcore.session(recipe, settings) as s:
        while s.steps:
            batch = s.batch(iter(s.generate(prompts=1)), [[1.0] * 4])
            s.forward_backward(iter(batch))
            s.step()
            if len(s.steps) == 2:
                s.save()
                saved = saved_steps(s.run_dir)
    dismiss_followers()
    with pytest.raises(rlcore.UserError, match="after the session's end"):
        s.save(s.run_dir / "late")
    return len(batch), saved, said.getvalue()


def test_a_careless_loop_loses_nothing(cpu_ranks, tiny_recipe, tmp_path):
    settings = {"run.dir": tmp_path, "checkpoint.overlap": True, "algorithm.name": "ppo", "algorithm.whiten": False}
    groups, saved, said = cpu_ranks(1).run(_careless_loop, tiny_recipe, settings | NO_EVALUATION)[0]
    assert (groups, saved, said.count("has not updated the critic")) == (1, [1], 1) and (tmp_path / "final").exists()


def _mistakes(s):
    messages = []

    def refused(call, *arguments):
        with pytest.raises((rlcore.UserError, rlcore.RunError)) as error:
            call(*arguments)
        messages.append(str(error.value))

    refused(s.step)
    groups = s.generate()
    refused(s.forward_backward, groups)
    refused(s.batch, groups, [1.0] * len(groups))
    refused(s.batch, groups, [[np.nan] * 4] * len(groups))
    refused(s.logprobs, groups, "reference")
    batch = s.batch(groups)
    refused(s.forward_backward, batch, "critic")
    s.forward_backward(batch)
    refused(s.forward_backward, batch)
    refused(s.generate)
    s.step()
    refused(s.save, s.run_dir)
    refused(s.forward_backward, batch)
    refused(s.generate)
    return messages


def test_calls_out_of_order_are_refused_by_name(in_session, tmp_path):
    expected = [
        "call forward_backward() first",
        "groups that the last batch() of this step has returned",
        "an entry for each group, with one for each of its samples",
        "an advantage that is not finite",
        "this recipe's models are policy",
        "trains only these: policy",
        "forward_backward() cannot come between",
        "generate() cannot come between",
        "already exists",
        "groups that the last batch() of this step has returned",
        "the run has ended with step 1",
    ]
    for message, part in zip(in_session(_mistakes, **{"train.steps": 1}), expected, strict=True):
        assert part in message
    assert (tmp_path / "run/final/model.safetensors").exists()
