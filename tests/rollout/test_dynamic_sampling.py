import asyncio
import threading
from dataclasses import replace

import pytest

from rlcore.algorithms.registry import filter_for
from rlcore.config.schema.learning import DynamicSamplingConfig
from rlcore.core.errors import RunError, UserError
from rlcore.core.trajectory import Score
from rlcore.rollout import dynamic_sampling
from rlcore.rollout.dynamic_sampling import DynamicSampling
from rlcore.rollout.source import StepGroups
from tests.support.records import scored_group
from tests.support.tasks import user_file

MIXED, CONSTANT = [0, 1], [1, 1]


class Prepared:
    def __init__(self, groups):
        self.groups, self.asked = groups, []

    def take(self, count):
        self.asked.append(count)
        groups, self.groups = self.groups[:count], self.groups[count:]
        return groups


def sampled(source, count, **settings):
    config = DynamicSamplingConfig(**settings)
    return StepGroups(*DynamicSampling(config, filter_for(config, {})).fill(count, source.take))


def take(rewards, count, **settings):
    source = Prepared([scored_group(draw, own) for draw, own in enumerate(rewards)])
    return sampled(source, count, **settings), source.asked


def test_it_oversamples_what_is_missing_until_the_batch_is_full():
    taken, asked = take([CONSTANT, MIXED, [1, None], CONSTANT, MIXED, MIXED], 2, oversample=2)
    assert asked == [4, 2] and [group.draw for group in taken.groups] == [1, 4] and len(taken.drawn) == 6
    expected = {"rollout/reward": 8 / 11, "actor/task_reward": 0.5, "rollout/rounds": 2, "rollout/filtered_ratio": 0.5}
    assert {name: taken.metrics[name] for name in expected} == pytest.approx(expected)


def test_when_the_retries_run_out(capsys):
    rewards = [CONSTANT, MIXED, CONSTANT, MIXED]
    taken, asked = take(rewards, 2, oversample=1, retries=1)
    assert asked == [2, 1] and len(taken.groups) == 1
    assert (
        "only 1 of 3 groups differ in their score, but a step needs 2; this step trains on" in capsys.readouterr().err
    )
    with pytest.raises(RunError, match="only 1 of 3 groups"):
        take(rewards, 2, oversample=1, retries=1, when_short="stop")


def test_it_filters_on_the_named_part():
    def with_accuracy(draw, accuracies):
        group = scored_group(draw, [0.1, 0.2])
        scores = [Score(s.score.reward, {"accuracy": own}) for s, own in zip(group.samples, accuracies, strict=True)]
        scores.append(Score(0.1))  # a reward may leave a part out
        return replace(group, samples=tuple(replace(group.samples[0], score=score) for score in scores))

    def kept(part):
        source = Prepared([with_accuracy(0, CONSTANT), with_accuracy(1, MIXED)])
        return sampled(source, 1, part=part).groups[0].draw

    assert (kept("score"), kept("accuracy")) == (0, 1)
    with pytest.raises(RunError, match="no such part; did you mean accuracy"):
        kept("acuracy")


FILTERS = """
def spoiling(rewards, parts, lengths, turns, response, finish_reason, response_ids, prompt_ids, row, set_name, least):
    assert (lengths.tolist(), turns.tolist(), response, finish_reason) == ([2, 2], [1, 1], ["", ""], ["length"] * 2)
    assert (response_ids[0].tolist(), prompt_ids.tolist(), set_name, parts) == ([7, 8], [0, 9], "data", [{}, {}])
    keep = rewards.sum() + row["tags"].pop() >= least
    response_ids[0][:], prompt_ids[:], parts[0]["new"] = 0, 0, 1
    return keep

def counting(rewards): return rewards.sum()
def forgetting(rewards): pass
def failing(row): return row["nothing"]
def unknown(values): return True
def waiting(signal): return signal.wait(30)
"""


@pytest.fixture
def filtering(tmp_path):
    named = user_file(tmp_path, FILTERS)

    def build(name, **args):
        config = DynamicSamplingConfig(filter=named(name), oversample=1)
        return DynamicSampling(config, filter_for(config, args))

    return build


def with_rows(*rewards):
    return Prepared([replace(scored_group(draw, own), row={"tags": [draw]}) for draw, own in enumerate(rewards)])


def test_a_users_filter_sees_copies_of_the_samples_that_have_a_score(filtering):
    source = with_rows([1, None, 0], [None, None], [0, 0], [0, 0], [1, 1])
    kept, drawn, metrics = filtering("spoiling", least=3).fill(2, source.take)
    assert [group.draw for group in kept] == [3, 4] and metrics["time/filter"] > 0
    assert [group.row for group in drawn] == [{"tags": [draw]} for draw in range(5)]
    sample = kept[0].samples[0]
    assert (sample.trajectory.ids.tolist(), kept[0].prompt_ids.tolist(), sample.score.parts) == ([7, 8], [0, 9], {})


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("counting", "must return True to keep the group, or False to drop it; it returned"),
        ("forgetting", "it returned None"),
        ("failing", r'(?s)failed:.*return row\["nothing"\].*KeyError'),
        ("unknown", "cannot be called: missing a required argument: 'values'; it can take the arguments rewards, "),
    ],
)
def test_a_mistake_in_a_filter_is_named(filtering, name, message):
    with pytest.raises((RunError, UserError), match=message) as raised:
        asyncio.run(filtering(name).decide(with_rows(MIXED).groups[0]))
    assert str(raised.value).startswith("algorithm.dynamic_sampling.filter=")


def test_the_event_loop_goes_on_during_a_slow_filter_and_the_user_is_told(filtering, monkeypatch):
    signal, warnings = threading.Event(), []
    monkeypatch.setattr(dynamic_sampling, "SLOW_SECONDS", 0.01)
    monkeypatch.setattr(dynamic_sampling, "warn", warnings.append)

    async def release_it_after_the_warning():
        deciding = asyncio.create_task(filtering("waiting", signal=signal).decide(scored_group(0, MIXED)))
        while not warnings and not deciding.done():
            await asyncio.sleep(0.01)
        signal.set()
        return await deciding

    assert asyncio.run(release_it_after_the_warning()) and "waiting takes over 0.01 s for a group" in warnings[0]
