import os
import shlex
import subprocess
import sys
import time
from dataclasses import replace
from pathlib import Path
from unittest.mock import patch

import pytest

import rlcore
from rlcore.config.load import load_recipe
from rlcore.core.errors import RankFailure
from rlcore.core.function_objects import Passed
from rlcore.run.folder import RunFolder
from rlcore.run.relaunch import Launch
from rlcore.run.train import ClaimedRun, train
from tests.support.runs import as_under_torchrun, command, environment, train_in_pool


def _fail_while_loading(recipe, is_own_loop):
    with patch.object(ClaimedRun, "_start_workers", side_effect=RankFailure("no memory")), pytest.raises(RankFailure):
        rlcore.session(recipe[0], recipe[1:]).__enter__() if is_own_loop else train(
            load_recipe(recipe[0], recipe[1:]), ""
        )


def test_a_run_that_fails_while_it_loads_can_start_again_from_its_folder(cpu_ranks, tiny_recipe, tmp_path):
    folder, recipe = RunFolder(tmp_path), [str(tiny_recipe), f"run.dir={tmp_path}", "train.steps=1", "eval.sets={}"]
    cpu_ranks(1).run(_fail_while_loading, recipe, True)
    assert folder.launch.needs_its_program
    cpu_ranks(1).run(as_under_torchrun, _fail_while_loading, recipe, False)
    assert (folder.state, folder.failure.message, folder.launch) == ("failed", "no memory", Launch([], 1, 1))
    train_in_pool(cpu_ranks(1), folder.recipe, tmp_path)
    assert (folder.state, folder.finished_at) == ("finished", 1)


def test_the_command_has_what_the_saved_recipe_lacks(monkeypatch):
    def resume(recipe):
        return Launch.of_this_process(recipe, has_own_loop=False).how_to_resume(Path("/my runs/a"))[1]

    recipe, run = load_recipe("quickstart"), "'/my runs/a/recipe.yaml' 'run.dir=/my runs/a'"
    on_ray = recipe.with_values({"ray.address": "auto", "ray.min_nodes": 4})
    assert resume(on_ray) == f"rlcore train {run} ray.address=auto ray.min_nodes=4"
    with_an_object = replace(recipe, reward=replace(recipe.reward, name=Passed.of(len, "object:len")))
    assert resume(with_an_object) == "run.dir=/my runs/a"
    for name in ("RANK", "LOCAL_RANK", "MASTER_ADDR", "MASTER_PORT", "WORLD_SIZE", "LOCAL_WORLD_SIZE"):
        monkeypatch.setenv(name, "8")
    assert resume(recipe) == f"python -m rlcore.cluster.torchrun --nproc-per-node=8 -m rlcore train {run}"
    monkeypatch.setenv("WORLD_SIZE", "16")
    assert resume(recipe) == f"launch/torchrun.sh {run}"


@pytest.mark.accept
@pytest.mark.timeout(900)
def test_a_run_on_ray_that_is_killed_while_it_loads_resumes(tiny_recipe, tmp_path):
    folder = RunFolder(tmp_path / "run")
    words = command("train", tiny_recipe, f"run.dir={folder.path}", "ray.device=cpu")
    with subprocess.Popen(words, env=environment()) as run:
        while not folder.recipe.exists():
            assert run.poll() is None
            time.sleep(0.05)
        run.kill()
    assert (folder.state, folder.holder.pid, folder.has_results) == ("stopped", run.pid, False)
    program, *arguments = shlex.split(folder.launch.how_to_resume(folder.path)[1])
    assert (program, arguments[-1]) == ("rlcore", "ray.device=cpu")
    subprocess.run([sys.executable, "-m", program, *arguments], env=environment(), cwd=os.sep, check=True)
    assert folder.finished_at == 3
