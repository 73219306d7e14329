"""How a trial's process may end. It imports no PyTorch here, so these tests are quick."""

import os
import signal
import subprocess
import sys
from functools import partial

import pytest

from rlcore.commands.sweep.isolation import run_isolated
from rlcore.core.endings import Ending


@pytest.mark.parametrize(
    ("code", "ending"),
    [
        ("pass", Ending(0)),
        ("from rlcore.core.errors import UserError; raise UserError('bad key')", Ending(2, "bad key")),
        ("1 / 0", Ending(1, "it has crashed; the traceback is above")),
        ("import signal; signal.raise_signal(9)", Ending(1, "its process was ended by signal 9 (Killed)")),
    ],
)
def test_each_ending_is_reported(code, ending):
    assert run_isolated(partial(exec, code, {})) == ending


SWEEP = """
from functools import partial
from rlcore.commands.sweep.isolation import run_isolated

raise SystemExit(run_isolated(partial(exec, "import time; print('running'); time.sleep(600)", {})).status)
"""


@pytest.mark.parametrize(("number", "status"), [(signal.SIGINT, 130), (signal.SIGTERM, 143), (signal.SIGKILL, -9)])
def test_a_trial_ends_with_its_sweep(number, status):
    words = ["env", "--default-signal=INT", sys.executable, "-c", SWEEP]
    with subprocess.Popen(words, stdout=subprocess.PIPE, start_new_session=True) as sweep:
        assert sweep.stdout.readline() == b"running\n"
        os.killpg(sweep.pid, number)
        sweep.communicate(timeout=60)  # the trial holds this pipe too
    assert sweep.returncode == status
