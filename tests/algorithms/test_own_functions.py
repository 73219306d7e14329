"""What a user's estimator, statistics and loss are given, and what that costs."""

import datetime
import json
import pickle
import re
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from unittest.mock import Mock, patch

import numpy as np
import pytest

import rlcore
from rlcore.algorithms.checks import checked_algorithm
from rlcore.buffer.records import decode_group, encode_group
from rlcore.cluster.launch import dismiss_followers
from rlcore.config.load import load_recipe
from rlcore.core.batch import Part, samples_of
from rlcore.core.errors import RunError, UserError
from rlcore.core.parts import whole_outputs
from rlcore.run.batches import AdvantageEstimator
from rlcore.run.identity import users_functions
from rlcore.run.models import RemoteModel
from rlcore.run.train import train
from tests.support import oracle, runs, tiny
from tests.support.cases import in_accept
from tests.support.records import scored_group
from tests.support.runs import ASYNCHRONOUS, as_under_torchrun, read_jsonl, train_in_pool
from tests.support.tasks import user_file

OWN = """
import pickle
import numpy as np

def reward(response, answer):
    return {"score": sum(map(str.islower, response)) / 12, "row": int(answer)}

def sees_all(rewards, groups, logprobs, old_logprobs, full_logprobs, entropy, engine_logprobs, reference_logprobs,
             teacher_logprobs, response_ids, prompt_ids, lengths, turns, finish_reason, parts, row, set_name, file):
    with open(file, "wb") as out:
        pickle.dump({name: value for name, value in locals().items() if name != "out"}, out)
    for arrays in (logprobs, old_logprobs, entropy, engine_logprobs, teacher_logprobs, response_ids, prompt_ids):
        for array in arrays:
            array[:] = 0
    row[0].clear(), parts[0].clear()
    rewards -= 0.25
    return rewards

def means(rewards, advantages, entropy, response_ids, teacher_logprobs, row, parts):
    assert [int(each["answer"]) for each in row] == [each["row"] for each in parts]
    named = {"advantage": advantages, "entropy_": entropy, "id": response_ids, "teacher": teacher_logprobs}
    return {name: np.concatenate(arrays).mean() for name, arrays in named.items()} | {"reward": rewards.mean()}

def logging(logprobs, advantages, old_entropy, response_ids, teacher_logprobs, reward, statistics):
    assert not response_ids.is_floating_point() and statistics.pop("reward") == reward
    logged = {"advantage": advantages, "entropy_": old_entropy, "id": response_ids, "teacher": teacher_logprobs}
    return -advantages * logprobs, logged | {"reward": reward}

def by_row(rewards, row, parts):
    assert [int(each["answer"]) for each in row] == [each["row"] for each in parts]
    return rewards - 0.25

def odd_rows(row, parts):
    assert {each["row"] for each in parts} == {int(row["answer"])}
    return int(row["answer"]) % 2 == 1

def takes_all(rewards, **others):
    assert set(others) == {"groups", "token_rewards", "values", "turn_lengths", "turn_rewards", "gamma", "gae_lambda"}
    return rewards

def has_own_settings(rewards, lengths, entropy=0.5, teacher_logprobs=False):
    return rewards * lengths + entropy

def own_kl(logprobs, teacher_logprobs): return logprobs * (logprobs - teacher_logprobs).detach()
def returning(result): return result
def wants_a_number(logprobs, threshold): return logprobs
def wants_reference(reference_logprobs): return {}
"""


@pytest.fixture
def own(tmp_path):
    return user_file(tmp_path, OWN)


def checked(**algorithm):
    recipe = load_recipe({"model": {"path": "m"}, "data": {"path": "d"}, "algorithm": algorithm})
    return recipe, checked_algorithm(recipe)


def batch_of(**algorithm):
    """Without a model, so any pass would fail."""
    recipe, algorithm = checked(**algorithm)
    estimator = AdvantageEstimator(recipe.algorithm, 8, algorithm, {"policy": Mock(spec=["drop_batch"])})
    return algorithm, samples_of(estimator.batch([scored_group(0, [0, 1])], 0, policy_is_frozen=False)[0])


def test_kwargs_bring_in_no_further_input_model_or_pass(own):
    algorithm, samples = batch_of(advantage=own("takes_all"))
    assert algorithm.roles == ("policy",) and [each.advantages[0] for each in samples] == [0, 1]


def test_a_name_that_is_the_users_own_setting_stays_so(own):
    algorithm, samples = batch_of(advantage=own("has_own_settings"), args={"lengths": 10})
    assert algorithm.roles == ("policy",) and [each.advantages[0] for each in samples] == [0.5, 10.5]


def test_statistics_and_a_filter_count_as_the_users_code(own):
    recipe, algorithm = checked(statistics=own("wants_reference"), dynamic_sampling={"filter": own("odd_rows")})
    assert algorithm.roles == ("policy", "reference") and algorithm.group_filter and recipe.algorithm.has_users_function
    assert set(users_functions(recipe)) == {"algorithm.statistics", "algorithm.dynamic_sampling.filter"}
    with pytest.raises(UserError, match=r"part=a has no effect: the filter \S+ does not use it"):
        checked(dynamic_sampling={"filter": own("odd_rows"), "part": "a"})
    with pytest.raises(UserError, match="none of your functions has an argument part"):
        checked(statistics=own("wants_reference"), dynamic_sampling={"enabled": True}, args={"part": "a"})
    with pytest.raises(UserError, match="missing a required argument: 'threshold'"):
        checked(loss=own("wants_a_number"))


@pytest.mark.parametrize(
    ("result", "message"),
    [
        (0.5, "must return a dict of numbers by name; it returned 0.5"),
        ({"threshold": [1, 2]}, r"must return finite numbers, but threshold is \[1, 2\]"),
        ({"threshold": "1"}, "must return finite numbers, but threshold is '1'"),
        ({"threshold": 1, "logprobs": 1}, "returned logprobs, which would hide the loss's own logprobs"),
        (
            {"limit": 1},
            "has the argument threshold, which algorithm.statistics=.* did not return; it can take .* limit, ",
        ),
    ],
)
def test_statistics_that_the_loss_cannot_take_are_named_on_the_controller(own, result, message):
    with pytest.raises(RunError, match=message):
        batch_of(statistics=own("returning"), loss=own("wants_a_number"), args={"result": result})


def test_the_columns_of_a_tree_that_was_cut_are_joined():
    parts = [Part(7, (range(2),), 3, 3, True), Part(7, (range(1), range(2, 3)), 3, 3, False)]
    outputs = [{parts[0]: np.array([[1, 2], [3, 4]], np.float32)}, {parts[1]: np.array([[0, 0], [5, 6]], np.float32)}]
    assert whole_outputs(outputs)[7].tolist() == [[1, 2], [3, 4], [5, 6]]


def test_a_record_holds_a_row_only_if_the_group_has_one():
    group, row = scored_group(0, [0, 1]), {"a": [1, {"b": None}], "day": datetime.date(2020, 1, 2)}
    assert "row" not in json.loads(encode_group(group))
    assert decode_group(json.loads(encode_group(replace(group, row=row)))).row == row | {"day": "2020-01-02"}


def _two_steps(recipe, settings):
    """The second has advantages of the loop's own. Returns their metrics, and the models that ran forward."""
    passes, forward = [], RemoteModel.forward

    def counted(model, groups, *rest):
        passes.extend([model.role] if groups else [])
        return forward(model, groups, *rest)

    try:
        with suppress(SystemExit), patch.object(RemoteModel, "forward", counted), rlcore.session(recipe, settings) as s:
            with pytest.raises(UserError, match="takes no advantages"):
                s.batch([], [], objective="sft")
            rows = []
            for step in s.steps:
                groups = s.generate()
                given = [[2.0] * len(group.samples) for group in groups] if step == 2 else None
                for minibatch in s.minibatches(s.batch(groups, given)):
                    s.forward_backward(minibatch)
                    s.step()
                rows.append(s.finish_step())
            return rows, passes
    finally:
        dismiss_followers()


@pytest.mark.parametrize(
    ("ranks", "layout"),
    [
        (2, "train.max_tokens_per_microbatch=64 algorithm.teacher_coef=0.5"),
        in_accept(4, "parallel.tp=2 parallel.pp=2"),
        in_accept(2, "parallel.cp=2"),
        in_accept(1, "algorithm.teacher_coef=0.1 algorithm.teacher_kl=exact"),
    ],
)
def test_an_estimator_sees_the_batch_and_spoils_nothing(
    cpu_ranks, tiny_recipe, tiny_model, own, tmp_path, ranks, layout
):
    teacher = tiny.save_model(tmp_path / "teacher", seed=1)
    settings = (
        f"{layout} run.dir={tmp_path}/run reward.name={own('reward')} teacher.path={teacher} eval.sets={{}} "
        f"algorithm.advantage={own('sees_all')} algorithm.statistics={own('means')} algorithm.loss={own('logging')} "
        f"algorithm.args.file={tmp_path}/seen train.steps=2 train.prompts_per_step=2 train.minibatches=2 "
        "rollout.top_k=40 checkpoint.enabled=false"
    )
    rows, passes = cpu_ranks(ranks).run(_two_steps, str(tiny_recipe), settings.split())[0]
    teachers = [] if "exact" in layout else ["teacher"]  # there, its pass for the hidden states gives the log-probs too
    assert sorted(passes) == sorted(["policy", "reference", *teachers] * 2)
    seen, samples = pickle.loads((tmp_path / "seen").read_bytes()), read_jsonl(tmp_path / "run/samples/step_1.jsonl")
    policy, teacher, tasks = (
        oracle.load(tiny_model),
        oracle.load(teacher),
        read_jsonl(tiny_recipe.parent / "train.jsonl"),
    )
    assert seen["groups"].tolist() == [0] * 4 + [1] * 4
    for index, sample in enumerate(samples):
        its = {name: values[index] for name, values in seen.items()}
        ids = sample["prompt_ids"], sample["response_ids"]
        assert (its["prompt_ids"].tolist(), its["response_ids"].tolist()) == ids
        assert (its["lengths"], its["turns"], its["set_name"]) == (len(ids[1]), 1, "data")
        assert (its["rewards"], its["finish_reason"]) == (sample["reward"], sample["finish_reason"])
        assert its["row"] == tasks[int(its["parts"]["row"])] and its["row"]["prompt"] in sample["prompt"]
        logprobs, entropy = (each.detach().numpy() for each in oracle.token_logprobs(policy, *ids))
        expected = {"full_logprobs": logprobs, "reference_logprobs": logprobs, "entropy": entropy}
        expected["teacher_logprobs"] = oracle.token_logprobs(teacher, *ids)[0].detach().numpy()
        expected["logprobs"] = expected["old_logprobs"] = its["engine_logprobs"]  # among the 40 likeliest tokens
        for name, values in expected.items():
            oracle.assert_close(its[name], values, name)
        assert (its["logprobs"] > its["full_logprobs"] + 1e-3).all()
    for name, key in {"entropy_": "entropy", "id": "response_ids", "teacher": "teacher_logprobs"}.items():
        assert rows[0][f"statistics/{name}"] == pytest.approx(np.concatenate(seen[key]).mean(), rel=1e-6)
    for row in rows:
        assert row["actor/logprob_error"] < 1.001 and row["statistics/reward"] == pytest.approx(row["rollout/reward"])
        for name in ("advantage", "entropy_", "id", "teacher", "reward"):
            assert row[f"actor/{name}"] == pytest.approx(row[f"statistics/{name}"], rel=1e-5)
    sampled_kl = 0.5 * rows[1]["actor/teacher_kl"] if "teacher_coef=0.5" in layout else 0
    assert rows[1]["statistics/advantage"] == pytest.approx(2 - sampled_kl, rel=1e-6)


def test_a_loss_without_advantages_would_lose_the_sampled_kl(own):
    recipe = {"model": {"path": "m"}, "data": {"path": "d"}, "teacher": {"path": "t"}, "algorithm": {"name": "distill"}}
    with pytest.raises(UserError, match=r"has no argument `advantages`.*algorithm.teacher_coef=0"):
        checked_algorithm(load_recipe(recipe, [f"algorithm.loss={own('own_kl')}"]))
    own_term = load_recipe(recipe, [f"algorithm.loss={own('own_kl')}", "algorithm.teacher_coef=0"])
    assert checked_algorithm(own_term).roles == ("policy", "teacher")


def test_a_torch_module_gets_what_its_forward_names(tmp_path):
    code = (
        "import torch\nclass Loss(torch.nn.Module):\n    def forward(self, logprobs): return -logprobs\nloss = Loss()"
    )
    _, algorithm = checked(loss=user_file(tmp_path, code)("loss"))
    assert algorithm.policy_loss({"logprobs": 2, "advantages": 3}) == -2


def _refusal(recipe, settings):
    with pytest.raises(UserError) as raised:
        train(load_recipe(recipe, settings.split()), "tiny")
    return str(raised.value)


@pytest.fixture
def small(own):
    return f"reward.name={own('reward')} eval.sets={{}} train.prompts_per_step=2 algorithm.group_size=2 train.steps=1"


def test_rows_pass_a_filter_a_store_a_replay_queue_and_a_resume(cpu_ranks, tiny_recipe, own, small, tmp_path):
    settings = f"{small} algorithm.advantage={own('by_row')} algorithm.dynamic_sampling.filter={own('odd_rows')}"
    settings += f" buffer.store={tmp_path}/groups.jsonl"
    train_in_pool(cpu_ranks(1), tiny_recipe, tmp_path / "explorer", f"{settings} run.mode=explore")
    stored = [record["row"]["answer"] for record in read_jsonl(tmp_path / "groups.jsonl") if "samples" in record]
    assert len(stored) == 2 and all(answer % 2 for answer in stored)
    settings += " run.mode=train buffer.priority=linear_decay buffer.reuse_cooldown=0 buffer.max_age=4"
    for steps in (1, 2):
        run = train_in_pool(cpu_ranks(1), tiny_recipe, tmp_path / "trainer", f"{settings} train.steps={steps}")
    assert [row["buffer/replayed"] for row in read_jsonl(run / "metrics.jsonl")] == [0, 2]


def test_a_store_or_a_saved_queue_without_rows_is_refused(cpu_ranks, tiny_recipe, own, small, tmp_path):
    settings = f"{small} buffer.store={tmp_path}/groups.jsonl buffer.priority=linear_decay buffer.reuse_cooldown=0"
    settings += " buffer.max_age=4"
    train_in_pool(cpu_ranks(1), tiny_recipe, tmp_path / "run", settings)
    settings += f" algorithm.advantage={own('by_row')}"
    for change, where in [
        (f"run.mode=train run.dir={tmp_path}/new", "groups.jsonl"),
        (f"run.allow_changes=true train.steps=2 run.dir={tmp_path}/run", "the saved replay queue"),
    ]:
        (message,) = cpu_ranks(1).run(as_under_torchrun, _refusal, str(tiny_recipe), f"{settings} {change}")
        assert "by_row takes the argument `row`, but" in message and f"{where} has groups without their rows" in message


@pytest.mark.faults
def test_an_asynchronous_run_with_episode_workers_filters_by_row(tiny_recipe, own, small, tmp_path):
    (tmp_path / "play.py").write_text("async def play(episode):\n    await episode.generate()\n")
    settings = f"{small} algorithm.advantage={own('by_row')} algorithm.dynamic_sampling.filter={own('odd_rows')}"
    settings += f" {ASYNCHRONOUS} workflow.name={tmp_path}/play.py:play workflow.processes=1 train.steps=3"
    runs.rlcore("train", tiny_recipe, *settings.split(), f"run.dir={tmp_path}/run")
    rows = read_jsonl(tmp_path / "run/metrics.jsonl")
    assert [row["rollout/groups"] for row in rows] == [2, 2, 2] and sum(row["time/filter"] for row in rows) > 0
    assert sum(row["buffer/dropped/filtered"] for row in rows) > 0


PAGE = (Path(__file__).parents[2] / "docs/own-functions.md").read_text()


@pytest.mark.accept
@pytest.mark.parametrize(
    "settings", [*re.findall(r"(?m)^rlcore train quickstart (.*)", PAGE), "algorithm.advantage=mine.py:with_bonus"]
)
def test_the_manuals_functions_train(cpu_ranks, tiny_recipe, tmp_path, settings):
    (tmp_path / "mine.py").write_text("\n".join(re.findall(r"(?s)```python\n(.*?)```", PAGE)))
    settings = settings.replace("mine.py", f"{tmp_path}/mine.py") + " train.steps=1 eval.sets={}"
    if "filter" in settings:  # it wants replies that end by themselves
        settings += " rollout.max_new_tokens=100 algorithm.group_size=2 algorithm.args.most=9"
    (row,) = read_jsonl(train_in_pool(cpu_ranks(1), tiny_recipe, tmp_path / "run", settings) / "metrics.jsonl")
    assert row["actor/grad_norm"] > 0
