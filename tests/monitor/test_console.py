import os
import pty
import subprocess
import sys

SCRIPT = """
from rlcore.monitor.console import step_display

with step_display(4) as display:
    display.show(1, {"rollout/reward": 0.25, "time/step": 30.0, "eval/a/reward": 1.0, "eval/a/accuracy": 0.5})
"""


def test_a_terminal_gets_a_bar_with_step_reward_and_time_left():
    ours, theirs = pty.openpty()
    with os.fdopen(ours, "rb", buffering=0) as screen, os.fdopen(theirs, "wb") as terminal:
        subprocess.run([sys.executable, "-c", SCRIPT], stdout=terminal, env=os.environ | {"TERM": "xterm"}, check=True)
        shown = screen.read(2**16).decode()
    assert all(part in shown for part in ["step 1/4", "━", "reward 0.250", "0:01:30 left", "eval a: accuracy 50.0%"])
