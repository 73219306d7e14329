import os
import pty
import subprocess
import sys

from rlcore.monitor.console import print_table, step_display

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


def test_pass_at_1_stands_beside_pass_at_k(capsys):
    metrics = {"accuracy": 0.3, "pass@1": 0.25, "pass@2": 0.4, "pass@16": 0.75}
    with step_display(4) as display:
        display.show(1, {f"eval/a/{name}": value for name, value in metrics.items()} | {"eval/b/reward": 0.5})
    assert (
        "eval a: accuracy 30.0%  pass@1 25.0%  pass@16 75.0%\nstep 1/4  eval b: reward 0.500\n"
        in capsys.readouterr().out
    )
    print_table({"final": {"sets": {"a": {"metrics": metrics, "sources": {}}}}})
    words = " ".join(capsys.readouterr().out.split())
    assert "pass@1 pass@k" in words and "30.0% 25.0% 75.0% @16" in words
