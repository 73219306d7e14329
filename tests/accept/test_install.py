"""The committed code installs into a new environment, and runs away from the checkout."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.runs import environment
from tests.support.studio import Studio, chromium, running_studio

pytestmark = [pytest.mark.accept, pytest.mark.timeout(1800)]
CHECKOUT = Path(__file__).parents[2]


def install(folder, source, extras=""):
    """Returns a function that runs a program of the new environment."""

    def run(program, *words, cwd=folder, **options):
        return subprocess.run([folder / "env/bin" / program, *words], cwd=cwd, **{"check": True} | options)

    subprocess.run([sys.executable, "-m", "venv", folder / "env"], check=True)
    # An older pip refuses a git URL without a host.
    requirement = CHECKOUT.as_uri().replace("file://", "git+file://localhost")
    if source == "wheel":
        run("pip", "wheel", "--quiet", "--no-deps", requirement)
        (requirement,) = folder.glob("rlcore-*.whl")
        requirement = requirement.as_uri()
    run("pip", "install", "--quiet", "--constraint", CHECKOUT / "constraints.txt", f"rlcore{extras} @ {requirement}")
    return run


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_install(tmp_path, source):
    run = install(tmp_path, source, "[studio]")
    run("rlcore", "selftest", "run.dir=selftest", env=environment())
    assert json.loads((tmp_path / "selftest/selftest.json").read_text())["passed"]
    run("rlcore", "train", "quickstart", "train.steps=2")
    run("rlcore", "train", "quickstart_agent", "train.steps=1", "eval.sets.heldout.max_rows=4")
    assert len(list(tmp_path.glob("runs/quickstart*/final/model.safetensors"))) == 2
    _look_at_the_studio(tmp_path)


def _look_at_the_studio(folder):
    from playwright.sync_api import expect

    with running_studio(folder, [folder / "env/bin/rlcore"]) as (port, link), chromium() as browser:
        page, studio = browser.new_page(), Studio(folder, port, link)
        page.goto(studio.url())
        expect(page.locator(".st-key-result")).to_contain_text("model.path is required")
        page.goto(studio.url("runs"))
        expect(page.locator(".vega-embed").first).to_be_visible()
        page.get_by_role("tab", name="Samples").click()
        expect(page.locator("article pre").first).to_be_visible()
        expect(page.get_by_test_id("stException")).to_have_count(0)


@pytest.mark.vllm
def test_the_selftest_passes_from_a_wheel_and_finds_a_planted_fault(tmp_path):
    run, offline = install(tmp_path, "wheel"), environment() | {"HF_HOME": str(tmp_path / "empty")}
    run("python", "-m", "tools.install_vllm", cwd=CHECKOUT)

    def results(name, *settings):
        status = run("rlcore", "selftest", f"run.dir={name}", *settings, env=offline, check=False).returncode
        rows = json.loads((tmp_path / name / "selftest.json").read_text())["rows"]
        return status, *({row["check"] for row in rows if row["status"] == each} for each in ("passed", "failed"))

    status, passed, failed = results("sound")
    assert (status, failed) == (0, set()) and {"built-in engine", "vLLM at TP2", "separate vLLM"} <= passed

    (file,) = tmp_path.glob("env/lib/*/site-packages/rlcore/layers/softmax_attention/training.py")
    file.write_text(file.read_text().replace("Scoring(kind.scale,", "Scoring(1.01 * kind.scale,"))
    status, passed, failed = results("faulty", "launcher=torchrun", "rollout.engine=builtin")
    assert status == 1 and "fp32 gradients" in failed - passed
