import random
from collections import Counter

import pytest

from rlcore.buffer.replay import Priority, ReplayEntry, ReplayQueue
from rlcore.config.schema.experience import BufferConfig
from rlcore.core.errors import SourceFailed, UserError
from tests.support.records import scored_group
from tests.support.tasks import user_file


def linear_decay(**args):
    return Priority(BufferConfig(priority="linear_decay", args=args))


def draws(entries):
    return [each.group.draw for each in entries]


def test_highest_first_and_oldest_among_ties():
    queue = ReplayQueue(linear_decay(decay=1), 10, cooldown=0, max_staleness=9, max_age=9)
    queue.add([scored_group(0, [1], 1), scored_group(1, [1], 0), scored_group(2, [1], 0)])
    assert [draws(queue.take(1, version)) for version in range(1, 6)] == [[0], [1], [2], [0], [1]]


@pytest.mark.parametrize(("cooldown", "steps"), [(None, [0]), (0, [0, 1, 2, 3, 4]), (1, [0, 2, 4]), (2, [0, 3])])
def test_the_cooldown_and_the_age_limit_count_steps(cooldown, steps):
    queue = ReplayQueue(linear_decay(), 10, cooldown, max_staleness=0, max_age=4)
    queue.add([scored_group(0, [1], 0)])
    assert [version for version in range(9) if queue.take(1, version)] == steps
    assert not queue.held and not queue.dropped.total()


def test_a_full_queue_evicts_its_lowest_priority():
    queue = ReplayQueue(linear_decay(), 2, cooldown=None, max_staleness=None, max_age=None)
    queue.add([scored_group(draw, [1], version) for draw, version in enumerate([2, 0, 3, 1])])
    assert draws(queue.take(1, 3)) == [2] and draws(queue.held) == [0, 3] and queue.dropped["evicted"] == 1


@pytest.mark.parametrize("seed", range(4))
def test_limits_hold_and_every_group_is_accounted_for(seed):
    dice = random.Random(seed)
    for _ in range(50):
        batch, staleness, cooldown = dice.randint(1, 5), dice.randint(0, 3), dice.choice([None, 0, 1, 3])
        luck = [dice.random() for _ in range(999)]
        priority = dice.choice([linear_decay(decay=dice.random() * 3), lambda held, _, of=luck: of[held.group.draw]])
        queue = ReplayQueue(priority, batch + dice.randint(0, 9), cooldown, staleness, max_age=dice.randint(4, 8))
        added, last_use, uses = 0, {}, Counter()
        for version in range(25):
            count = max(dice.randint(1, 6), batch - queue.available(version))
            ages = [dice.randint(0, min(staleness, version)) for _ in range(count)]
            queue.add(scored_group(added + place, [0, 1], version - age) for place, age in enumerate(ages))
            added += count
            taken = queue.take(batch, version)
            assert len(set(draws(taken))) == batch and len(queue.held) <= queue.capacity
            for each in taken:
                draw = each.group.draw
                assert version - each.group.version <= (queue.max_age if uses[draw] else staleness)
                assert each.uses == uses[draw] and len(each.group.samples) == 2
                assert draw not in last_use or version - last_use[draw] > cooldown
                last_use[draw], uses[draw] = version, uses[draw] + 1
            assert len(last_use) + queue.dropped.total() + sum(not each.uses for each in queue.held) == added


def test_a_users_function_gets_what_it_names(tmp_path):
    source = "def spread(rewards, lengths, age, uses, scale): return scale * rewards.std() + lengths.sum() - age - uses"
    priority = Priority(BufferConfig(priority=user_file(tmp_path, source)("spread"), args={"scale": 100}))
    assert priority(ReplayEntry(scored_group(0, [0, None, 1], version=2), uses=1), 5) == 50 + 4 - 3 - 1
    assert priority(ReplayEntry(scored_group(0, [None])), 0) == -float("inf")


@pytest.mark.parametrize(
    ("source", "args", "error", "message"),
    [
        ("def f(reward): ...", {}, UserError, "the arguments version, age, uses, rewards.*in buffer.args"),
        ("def f(): ...", {"decay": 1}, UserError, "buffer.args.decay has no effect"),
        ("def f(age): ...", {"age": 1}, UserError, "would hide"),
        ("def f(): return float('nan')", {}, SourceFailed, "must return a finite number; it returned nan"),
        ("def f(rewards): return rewards", {}, SourceFailed, "must return a finite number"),
        ("def f(): return 1 / 0", {}, SourceFailed, "(?s)user.py.*ZeroDivisionError"),
    ],
)
def test_a_faulty_function(tmp_path, source, args, error, message):
    with pytest.raises(error, match=message):
        Priority(BufferConfig(priority=user_file(tmp_path, source)("f"), args=args))(
            ReplayEntry(scored_group(0, [0, 1])), 0
        )
