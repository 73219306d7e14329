"""The committed code installs into a new environment, and runs away from the checkout."""

import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = [pytest.mark.accept, pytest.mark.timeout(1800)]
CHECKOUT = Path(__file__).parents[2]


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_install(tmp_path, source):
    def run(*words):
        subprocess.run(words, check=True, cwd=tmp_path)

    run(sys.executable, "-m", "venv", "env")
    requirement = f"git+{CHECKOUT.as_uri()}"
    if source == "wheel":
        run("env/bin/pip", "wheel", "--quiet", "--no-deps", requirement)
        (requirement,) = tmp_path.glob("rlcore-*.whl")
    run("env/bin/pip", "install", "--quiet", "--constraint", CHECKOUT / "constraints.txt", requirement)
    run("env/bin/rlcore", "train", "quickstart", "train.steps=2")
    assert len(list(tmp_path.glob("runs/quickstart-*/final/model.safetensors"))) == 1
