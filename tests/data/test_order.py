import json
from collections import Counter

import pytest

from rlcore.data.order import Mix, Order, PassRates


def take(order, count):
    return [order.next_row() for _ in range(count)]


@pytest.mark.parametrize("rows", [3, 30])
def test_each_row_comes_once_per_epoch(rows):
    order = Order(rows, seed=1)
    epochs = [take(order, rows) for _ in range(6)]
    assert all(sorted(own) == list(range(rows)) for own in epochs)
    assert len({tuple(own) for own in epochs}) > 1
    assert take(Order(rows, 1, shuffle=False), 2 * rows) == 2 * list(range(rows))


def test_by_difficulty_with_ties_shuffled():
    difficulties = [2, 0, 1] * 5
    order = Order(15, 0, difficulties=difficulties)
    first, second = take(order, 15), take(order, 15)
    assert first != second and [difficulties[row] for row in first + second] == 2 * sorted(difficulties)


def test_every_stretch_of_a_mix_has_its_shares():
    draws = Mix({"a": Order(2, 0), "b": Order(50, 0, number=1)}, {"a": 3, "b": 1}).draw(200)
    assert all(Counter(draw.set for draw in draws[at : at + 8]) == {"a": 6, "b": 2} for at in range(192))
    assert sorted(draw.row for draw in draws if draw.set == "b") == list(range(50))


def outcomes(row):
    return [[False, False], [True, True], [True, False]][row % 3]


def curriculum():
    orders = {name: Order(30, 0, pass_rates=PassRates(30, 8, 0.1), number=at) for at, name in enumerate("ab")}
    return Mix(orders, {"a": 0.3, "b": 0.7})


def play(mix, steps):
    drawn = []
    for _ in range(steps):
        drawn += mix.draw(5)
        for _, name, row in drawn[-5:]:
            mix.orders[name].pass_rates.note(row, outcomes(row))
    return drawn


def test_tasks_that_are_sometimes_solved_are_favoured_and_none_is_lost():
    drawn = [draw.row for draw in play(curriculum(), 600) if draw.set == "b"]
    assert sorted(drawn[:30]) == sorted(set(drawn[30:])) == list(range(30))
    assert sum(row % 3 == 2 for row in drawn[30:]) / len(drawn[30:]) == pytest.approx(1 / 1.2, abs=0.03)


def test_only_recent_outcomes_count_and_a_large_group_counts_whole():
    rates = PassRates(2, 4, revisit=0)
    verdicts = []
    for passed in [False, False, True, True, True, True]:
        rates.note(0, [passed])
        verdicts.append(rates.passes_over(0, [0]))
    rates.note(1, [True] + 9 * [False])
    assert verdicts == [False, True, False, False, False, True] and not rates.passes_over(1, [0])


def test_the_state_is_all_that_later_draws_depend_on():
    whole, resumed = curriculum(), curriculum()
    play(whole, 33)
    resumed.restore(json.loads(json.dumps(whole.state())))
    assert play(resumed, 20) == play(whole, 20)
