"""Seeded runs of the queue, in which groups finish in any order, fail or are filtered, and the run is resumed."""

import itertools
import random
from dataclasses import dataclass, field

import pytest

from rlcore.rollout.admission import GroupQueue
from tests.support.records import scored_group


@dataclass
class Simulation:
    dice: random.Random
    queue: GroupQueue
    drop_chance: float
    running: dict = field(default_factory=dict)  # each draw's version, and how quick it is
    owed: list = field(default_factory=list)
    dropped: list = field(default_factory=list)
    numbers: itertools.count = field(default_factory=itertools.count)

    def admit(self, version):
        for _ in range(self.queue.room):
            draw = self.owed.pop(0) if self.owed else next(self.numbers)
            self.queue.start(draw)
            self.running[draw] = version, self.dice.choice([1, 1, 1, 0.001])

    def end_one(self):
        (draw,) = self.dice.choices(list(self.running), [speed for _, speed in self.running.values()])
        version, _ = self.running.pop(draw)
        if self.dice.random() < self.drop_chance:
            self.queue.drop(draw)
            self.dropped.append(draw)
        else:
            self.queue.finish(scored_group(draw, [0, 1], version))


@pytest.mark.parametrize("seed", range(8))
def test_the_bound_holds_nothing_is_lost_and_nothing_waits_for_ever(seed):
    dice, overtakes = random.Random(seed), 0
    for _ in range(60):
        batch, steps, trained = dice.randint(1, 6), dice.randint(1, 15), []
        capacity = dice.choice([None, batch + dice.randint(2, 8)])
        run = Simulation(dice, GroupQueue(dice.randint(0, 4), batch, capacity), dice.choice([0, 0.3, 0.9, 1]))
        for version in range(steps):
            saved = []
            if dice.random() < 0.15:  # a resume, perhaps with a lower bound
                saved = sorted(run.queue.finished, key=lambda group: group.version)
                run.owed = sorted([*run.owed, *run.running, *(group.draw for group in saved)])
                run.queue, run.running = GroupQueue(dice.randint(0, run.queue.staleness), batch, capacity), {}
            queue, count, patience = run.queue, batch + dice.choice([0, 0, 0, 2]), len(run.dropped) + 20
            queue.begin_step(version, count, steps - 1 - version)
            for group in filter(queue.adopt, saved):
                run.owed.remove(group.draw)
            while True:
                if not (gives_up := len(run.dropped) >= patience):
                    run.admit(version)
                assert queue.running + len(queue.finished) <= (capacity or count + queue.staleness * batch)
                if (taken := queue.take(short=gives_up)) is not None:
                    break
                assert run.running, "the step waits, and nothing runs"
                run.end_one()
            assert len(taken) == count or gives_up
            assert all(version - group.version <= queue.staleness and len(group.samples) == 2 for group in taken)
            overtakes += any(draw < group.draw for draw in run.running for group in taken)
            trained += [group.draw for group in taken]
            for _ in range(dice.randint(0, 12)):  # during the update
                run.admit(version)
                if run.running:
                    run.end_one()
        assert not run.running and not run.queue.finished
        assert sorted(trained + run.dropped + run.owed) == list(range(next(run.numbers)))
    assert overtakes > 20, "short groups should not wait for long ones"


def test_it_admits_as_defined():
    """While accepted + running < (staleness + version + 1) * batch."""
    queue, started = GroupQueue(staleness=2, per_step=3), 0
    for version in range(5):
        queue.begin_step(version, 3, steps_after=100)
        for draw in range(started, started := started + queue.room):
            queue.start(draw)
            queue.finish(scored_group(draw, [0], version))
        assert started == (2 + version + 1) * 3
        assert [group.draw for group in queue.take()] == [3 * version + place for place in range(3)]
        assert queue.room == 0


def test_a_batch_waits_for_a_group_that_would_expire():
    queue = GroupQueue(staleness=1, per_step=1)
    queue.begin_step(0, 1, 9)
    queue.start(0), queue.start(1), queue.finish(scored_group(1, [0], 0))
    assert [group.draw for group in queue.take()] == [1]
    queue.begin_step(1, 1, 8)
    queue.start(2), queue.finish(scored_group(2, [0], 1))
    assert queue.take() is None
    queue.finish(scored_group(0, [0], 0))
    assert [group.draw for group in queue.take()] == [0]
