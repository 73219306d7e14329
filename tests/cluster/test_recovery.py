import pytest

from tools.kill_drill import drill


@pytest.mark.faults
@pytest.mark.timeout(600)
def test_a_few_seeded_kills(tmp_path):
    hits = drill(tmp_path, kills=4, seed=0, kills_per_run=2)
    assert {(launcher, victim) for launcher, victim, _ in hits} == {
        (launcher, victim) for launcher in ("ray", "torchrun") for victim in ("worker", "controller")
    }
