import pytest


def assert_planned(update):
    """The activations are compared by themselves too, because the state is exact and would hide their error."""
    assert update.planned.peak == pytest.approx(update.peak, rel=0.1)
    assert update.planned.activations == pytest.approx(update.activations, rel=0.1)
