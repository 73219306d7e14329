import pytest

# The recipes for long contexts and large models, with their GPUs.
AT_THE_LIMIT = {"gpu_80gb_7b": 1, "gpus_8_128k": 8, "gpus_32_32k": 32, "gpus_128": 128}


def assert_planned(update):
    """The activations are compared by themselves too, because the state is exact and would hide their error."""
    assert update.planned.peak == pytest.approx(update.peak, rel=0.1)
    assert update.planned.activations == pytest.approx(update.activations, rel=0.1)
