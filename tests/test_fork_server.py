"""A forked process must look like one that has started cold, or the tests that use it would prove less."""

import os
import signal
import subprocess
import sys

import pytest

from tests.support import fork_server

PROGRAM = """
import atexit, os, signal, sys

print("torch" in sys.modules)
print(__name__, sys.argv, sys.path[0], os.getcwd(), os.environ["WORD"], input(), signal.getsignal(signal.SIGHUP))
atexit.register(print, "at exit", file=sys.stderr)
"""


def start(folder, ending, variables):
    (folder / "program.py").write_text(PROGRAM + ending)
    words = ["env", "--ignore-signal=HUP", "--default-signal=INT", "WORD=mine", sys.executable, "program.py", "a b"]
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    return subprocess.Popen(words, cwd=folder, env=os.environ | variables, text=True, **pipes)


@pytest.mark.parametrize("ending", ["", "sys.exit(3)", "sys.exit('why')", "1 / 0", "raise KeyboardInterrupt"])
def test_a_fork_ends_as_a_cold_process_does(tmp_path, ending):
    outcomes = {}
    for variables in ({}, fork_server.variables()):
        process = start(tmp_path, ending, variables)
        output, errors = process.communicate("typed\n")
        is_warm, printed = output.split("\n", 1)
        outcomes[is_warm] = process.returncode, printed, errors.splitlines()[-2:]
    assert outcomes["True"] == outcomes["False"]


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_a_signal_reaches_the_fork(tmp_path, number):
    process = start(tmp_path, "sys.stdout.flush(); import time; time.sleep(600)", fork_server.variables())
    print("typed", file=process.stdin, flush=True)
    assert process.stdout.readline() == "True\n"
    process.send_signal(number)
    process.communicate(timeout=60)  # only the fork holds these pipes
    assert process.returncode == -number
