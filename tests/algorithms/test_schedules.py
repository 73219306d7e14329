import pytest

from rlcore.algorithms.schedules import learning_rate
from rlcore.config.schema.learning import OptimConfig


@pytest.mark.parametrize(
    ("schedule", "warmup", "rates"),
    [
        ("constant", 0, [1, 1, 1, 1]),
        ("constant", 2, [0.5, 1, 1, 1]),
        ("constant", 8, [0.125, 0.25, 0.375, 0.5]),
        ("linear", 0, [1, 0.75, 0.5, 0.25]),
        ("linear", 2, [0.5, 1, 1, 0.5]),
        ("linear", 4, [0.25, 0.5, 0.75, 1]),
        ("cosine", 1, [1, 1, 0.75, 0.25]),
    ],
)
def test_schedule(schedule, warmup, rates):
    config = OptimConfig(lr=1.0, schedule=schedule, warmup_steps=warmup)
    assert [learning_rate(config, step, 4) for step in (1, 2, 3, 4)] == pytest.approx(rates)
