"""Whole runs whose functions are a notebook's objects."""

import json
import re
import shutil
import subprocess
import sys
from pathlib import Path
from unittest.mock import patch

import pytest

import rlcore
from rlcore.config.load import load_recipe
from rlcore.core.function_objects import KEYWORDS
from rlcore.run.train import train
from tests.support import runs
from tests.support.cases import in_accept
from tests.support.notebook import CELLS, HELPER, SETTINGS, run_cells

ROOT = Path(__file__).parents[2]
IN_THE_FILE = dict(zip(KEYWORDS, ["reward", "workflow", "estimator", "own_loss", "spread", "keep"], strict=True))


def _notebook(folder, edit=("", "")):
    sys.modules.pop("beside_notebook", None)
    with patch.object(sys, "path", [str(folder), *sys.path]):
        return run_cells(*(cell.replace(*edit) for cell in CELLS))


def _train(recipe, folder, settings, edit=("", "")):
    """Each call is a new kernel. Returns the result, or the error's message."""
    with patch.object(sys, "path", [str(folder), *sys.path]):
        try:
            return rlcore.train(recipe, SETTINGS | settings, **_notebook(folder, edit)["functions"])
        except (rlcore.UserError, rlcore.RunError) as error:
            return str(error)


@pytest.fixture(scope="module")
def folder(cpu_ranks, tiny_recipe, tmp_path_factory):
    """It holds the notebook's module, and its `run` of one step."""
    folder = tmp_path_factory.mktemp("notebook")
    (folder / "beside_notebook.py").write_text(HELPER)
    (result,) = cpu_ranks(1).run(_train, tiny_recipe, folder, {"run.dir": folder / "run", "train.steps": 1})
    assert not isinstance(result, str), result
    return folder


@pytest.fixture
def resume(cpu_ranks, tiny_recipe, folder, tmp_path):
    settings = {"run.dir": shutil.copytree(folder / "run", tmp_path / "run", symlinks=True)}
    return lambda edit, beside=folder, **more: cpu_ranks(1).run(_train, tiny_recipe, beside, settings | more, edit)[0]


def test_a_resumed_run_of_objects_equals_one_of_a_file_on_two_ranks(resume, cpu_ranks, tiny_recipe, folder, tmp_path):
    result = resume(("def scaled", "\n# Moved.\ndef scaled"))
    assert result.step == 2 and all(result.series("actor/grad_norm").values())
    assert any(result.series("rollout/filtered_ratio").values())
    (folder / "mine.py").write_text("".join(CELLS))
    named = {KEYWORDS[word]: f"{folder}/mine.py:{name}" for word, name in IN_THE_FILE.items()}
    settings = " ".join(f"{key}={value}" for key, value in (SETTINGS | named | {"parallel.dp": 2}).items())
    runs.assert_same_run(result.run_dir, runs.train_in_pool(cpu_ranks(2), tiny_recipe, tmp_path / "file", settings))
    assert "Be brief." in runs.read_jsonl(result.run_dir / "samples/step_1.jsonl")[0]["prompt"]


@pytest.mark.parametrize(
    ("edit", "keys"),
    [
        (("2.0", "3.0"), ["algorithm.advantage", "algorithm.loss"]),
        in_accept(("1.0 +", "2.0 +"), ["algorithm.statistics"]),
        in_accept(('"?"', '"!"'), ["workflow.name"]),
        in_accept(("0.3", "0.4"), ["algorithm.dynamic_sampling.filter"]),
    ],
)
def test_a_resume_names_the_functions_that_have_changed(resume, edit, keys):
    assert re.findall(r"(?m)^  (\S+): object:", resume(edit)) == keys


def test_a_resume_notices_an_edit_beside_the_notebook(resume, tmp_path):
    (tmp_path / "beside_notebook.py").write_text(HELPER.replace("12", "13"))
    assert re.findall(r"(?m)^  (\S+): object:", resume(("", ""), tmp_path)) == ["algorithm.loss", "reward.name"]


def _as_the_last_release(recipe, folder, run):
    with patch("rlcore.run.identity.users_functions", return_value={}):  # it stored no fingerprints of them
        _train(recipe, folder, {"run.dir": run, "train.steps": 1})
    return [_train(recipe, folder, {"run.dir": run}, edit) for edit in [("+ sum(", "- sum("), ("", "")]]


@pytest.mark.accept
def test_an_older_checkpoint_compares_the_functions_names(cpu_ranks, tiny_recipe, folder, tmp_path):
    ((refusal, resumed),) = cpu_ranks(1).run(_as_the_last_release, tiny_recipe, folder, tmp_path)
    assert "reward.name: object:lambda_" in refusal and resumed.step == 2


@pytest.mark.faults
def test_an_exception_in_the_loss_shows_its_line(resume):
    message = resume(("/ spread", "/ spread + 1 / 0"), **{"run.allow_changes": True})
    assert "algorithm.loss=object:loss failed" in message and "/ spread + 1 / 0" in message


def _without_the_functions_of_training(folder, output):
    with patch.object(sys, "path", [str(folder), *sys.path]):
        to_score = _notebook(folder)["to_score"]
        scores = rlcore.evaluate(folder / "run", output=output / "eval", **to_score)
        with pytest.raises(
            rlcore.UserError, match=r"algorithm.advantage=object:Centred was a .* again as `estimator=`"
        ):
            rlcore.train(folder / "run/recipe.yaml", {"run.dir": output / "again"}, **to_score)
    with pytest.raises(
        rlcore.UserError, match=r"was a Python object, .* command line, set reward.name=file.py:function"
    ):
        train(load_recipe(str(folder / "run/recipe.yaml"), [f"run.dir={output / 'again'}"]), "as_the_command")
    return scores.score().metrics["reward"]


def test_only_an_evaluation_does_without_the_functions_of_training(cpu_ranks, folder, tmp_path):
    (reward,) = cpu_ranks(1).run(_without_the_functions_of_training, folder, tmp_path)
    assert reward == runs.read_jsonl(folder / "run/metrics.jsonl")[-1]["eval/heldout/reward"]


def _session_with_a_loader_a_logger_and_a_priority(recipe, folder):
    steps = []

    class Logger:
        def log(self, step, metrics):
            steps.append(step)

    settings = {"run.dir": folder, "train.steps": 1, "eval.sets": {}, "buffer.reuse_cooldown": 0, "buffer.max_age": 2}
    settings |= {"data.loader": lambda: [{"prompt": "loaded"}] * 5, "log.custom": [Logger, lambda: Logger()]}
    with rlcore.session(
        recipe, settings | {"buffer.priority": lambda: 1.0}, loss=lambda logprobs: logprobs * 0 + 3
    ) as s:
        groups = s.generate()
        s.forward_backward(s.batch(groups))
        s.step()
        loss = s.finish_step()["actor/loss"]
    return groups[0].prompt, loss, steps


def test_a_session_and_the_keys_without_a_keyword(cpu_ranks, tiny_recipe, tmp_path):
    ((prompt, loss, steps),) = cpu_ranks(1).run(_session_with_a_loader_a_logger_and_a_priority, tiny_recipe, tmp_path)
    assert "loaded" in prompt and loss == pytest.approx(3) and steps == [1, 1]


def _examples_of_the_manual(recipe, folder):
    """With the tiny recipe for the quick start's, and fewer steps."""
    text = "".join(re.findall(r"(?ms)^```python\n(.*?)^```", (ROOT / "docs/python.md").read_text()))
    text = text.replace('"quickstart"', repr(str(recipe))).replace('steps": 12', 'steps": 1')
    notebook = run_cells(text.replace('"runs/', f'"{folder}/'))
    return notebook["run"].metrics[1], len(notebook["result"].scores)


@pytest.mark.faults
def test_the_examples_of_the_manual(cpu_ranks, tiny_recipe, tmp_path):
    ((metrics, scores),) = cpu_ranks(1).run(_examples_of_the_manual, tiny_recipe, tmp_path)
    assert scores == 2 and metrics["actor/grad_norm"] > 0 and "rollout/filtered_ratio" in metrics


KERNEL = """
import json, sys
from jupyter_client.manager import start_new_kernel
manager, client = start_new_kernel(startup_timeout=300)
try:
    for cell in json.load(sys.stdin):
        assert client.execute_interactive(cell, timeout=600)["content"]["status"] == "ok"
finally:
    manager.shutdown_kernel()
"""
# The first life of the last rank ends in step 2, once step 1 is saved.
CRASH = """
def crashing(logprobs, advantages, spread):
    if os.path.isdir("run/checkpoints/step_1") and not os.path.exists("crashed"):
        open("crashed", "w").close()
        os._exit(1)
    return own_loss(logprobs=logprobs, advantages=advantages, spread=spread)

functions["loss"] = crashing
"""


@pytest.mark.accept
def test_a_real_kernel_with_ray_episode_workers_and_restarts(cpu_ranks, tiny_recipe, tmp_path):
    libraries = tmp_path / "libraries"
    subprocess.run([sys.executable, "-m", "pip", "install", "--quiet", "--target", libraries, "ipykernel"], check=True)
    (tmp_path / "beside_notebook.py").write_text(HELPER)
    variables = runs.environment() | {"PYTHONPATH": f"{ROOT}:{libraries}", "IPYTHONDIR": str(tmp_path / "ipython")}
    variables["JUPYTER_DATA_DIR"] = str(tmp_path / "jupyter")

    def in_a_new_kernel(steps, *more):
        settings = SETTINGS | {"run.dir": "run", "train.steps": steps, "workflow.processes": 1, "checkpoint.every": 1}
        call = f"run = rlcore.train({str(tiny_recipe)!r}, {settings}, **functions)"
        cells = json.dumps(["import asyncio; asyncio.get_running_loop()", *CELLS, CRASH, call, *more])
        words = [sys.executable, "-c", KERNEL]
        result = subprocess.run(words, input=cells, cwd=tmp_path, env=variables, capture_output=True, text=True)
        assert result.returncode == 0, result.stdout + result.stderr
        return result.stdout + result.stderr

    output = in_a_new_kernel(2)
    assert "episodes in 1 worker(s)" in output and "Restarting the workers" in output, output
    assert "resume  after step 2" in in_a_new_kernel(3, "rlcore.evaluate(run, **to_score).score()")
    (plain,) = cpu_ranks(1).run(_train, tiny_recipe, tmp_path, {"run.dir": tmp_path / "plain", "train.steps": 3})
    runs.assert_same_run(tmp_path / "run", plain.run_dir)
