"""The races' clocks and verdicts, without TRL."""

import json
import subprocess
import sys

import pytest
import torch

from rlcore.config.load import load_recipe
from tools.reference_step import Timing
from tools.time_to_accuracy import ACCURACY, Finish, time_until, trl_job, verdict
from tools.traced_products import traced_products


def run_that_reports(accuracies, then):
    lines = "".join(json.dumps({"step": 4 * index, ACCURACY: each}) + "\n" for index, each in enumerate(accuracies))
    script = f"import pathlib, sys, time; pathlib.Path('metrics.jsonl').write_text({lines!r}); {then}"
    return lambda folder: subprocess.Popen([sys.executable, "-c", script], cwd=folder)


def test_a_run_ends_at_its_first_evaluation_that_reaches_the_accuracy():
    assert time_until(0.9, run_that_reports([0.3, 0.9, 0.95], "time.sleep(1000)"))[1:] == (4, 0.9, True)
    assert time_until(0.9, run_that_reports([0.3, 0.89], "pass"))[1:] == (4, 0.89, False)
    with pytest.raises(SystemExit, match="status 3"):
        time_until(0.9, run_that_reports([0.3], "sys.exit(3)"))


@pytest.mark.parametrize(
    ("seconds", "we_reach", "trl_reaches", "is_met"),
    [(99, True, True, True), (101, True, True, False), (10, False, True, False), (101, True, False, False)],
)
def test_verdict(seconds, we_reach, trl_reaches, is_met):
    assert verdict([Finish(seconds, 8, 0.9, we_reach)], [Finish(300, 8, 0.9, trl_reaches)])[1] is is_met


def test_trl_gets_the_quick_starts_recipe():
    recipe = load_recipe("quickstart", ["optim.lr=3e-5"])
    job = trl_job(recipe)
    assert len(job["held_out"]) == 100 and job["settings"]["learning_rate"] == 3e-5
    assert len(job["settings"]["rows"]) == recipe.train.steps * recipe.train.prompts_per_step


def test_steps_on_a_busy_machine_do_not_count():
    assert Timing([90, 50, 52, 140], 1).is_steady and not Timing([50, 140, 52, 141], 1).is_steady


def test_each_traced_product_counts_once(tmp_path):
    hidden, weight = torch.ones(8, 16), torch.ones(32, 16)
    with torch.profiler.profile(record_shapes=True) as trace:
        torch.nn.functional.linear(hidden, weight, torch.ones(32)).exp()
        torch.bmm(hidden.view(2, 4, 16), weight.T.expand(2, 16, 32))
        torch.ops.mkldnn._linear_pointwise(hidden, weight, None, "none", [], "")
        torch.ops.mkldnn._linear_pointwise.binary(hidden, torch.ones(8, 32), weight, None, "add")
        with torch._C._profiler._RecordFunctionFast("rlcore::linear", (hidden, weight)):
            hidden @ weight.T
    trace.export_chrome_trace(str(tmp_path / "trace.json.gz"))
    products = traced_products(tmp_path / "trace.json.gz")
    assert products.flops == 5 * 2 * 8 * 16 * 32 and products.seconds > 0
