from unittest.mock import Mock

import pytest

from rlcore.checkpoints.saving import Checkpoints
from rlcore.config.schema.running import CheckpointConfig
from tests.support.runs import saved_steps


@pytest.fixture
def after_each_step(tmp_path, monkeypatch):
    """The steps that have a checkpoint, on a clock that only the steps move. Last come those after a stop."""
    clock = Mock(monotonic=Mock(return_value=0))
    monkeypatch.setattr("rlcore.checkpoints.saving.time", clock)

    def run(steps, minutes, **settings):
        checkpoints, history = Checkpoints(CheckpointConfig(**settings), tmp_path, [], Mock(), Mock(evaluations={})), []
        for step in range(1, steps + 1):
            clock.monotonic.return_value += 60 * minutes
            checkpoints.save_if_due({"step": step})
            history.append(saved_steps(tmp_path))
        checkpoints.begin({"step": steps})
        return history

    return run


@pytest.mark.parametrize(("minutes", "steps_at_risk"), [(1, 30), (8, 3), (20, 1), (45, 1)])
def test_by_default_a_kill_costs_at_most_half_an_hour_or_one_step(after_each_step, minutes, steps_at_risk):
    history = after_each_step(35, minutes)
    assert max(step + 1 - max(saved, default=0) for step, saved in enumerate(history, start=1)) == steps_at_risk


@pytest.mark.parametrize(("keep", "kept"), [(None, [3, 6, 8]), (2, [3, 6, 8]), (1, [6, 8])])
def test_the_clocks_saves_do_not_pile_up_or_push_out_others(after_each_step, tmp_path, keep, kept):
    assert after_each_step(8, 45, every=3, keep=keep)[-1] == kept
    assert saved_steps(tmp_path) == kept[-(keep or 3) :], "after the stop, the last one counts"


def test_a_stop_keeps_what_the_clock_has_saved(after_each_step, tmp_path):
    after_each_step(2, 45, keep=None)
    assert saved_steps(tmp_path) == [2] and not list(tmp_path.rglob("interim"))


def test_it_can_be_switched_off(after_each_step):
    assert after_each_step(3, 45, every_minutes=0) == [[], [], []]
