"""A run's code, model, held-out set and date are fixed at its start."""

import json
import os
import shutil

import pytest

from rlcore.config.load import load_recipe
from rlcore.core.code_snapshot import CodeSnapshot
from rlcore.formats import hf_folder
from tests.support import tiny
from tests.support.runs import read_jsonl, results_of, rlcore, saved_steps, train_in_pool, write_jsonl, write_recipe

CODE = """
def reward(response):
    import helper
    return helper.WORTH * len(response)

async def flow(episode):
    await episode.generate()
"""
DATED = "{{ strftime_now('%Y-%m-%d') }}" + tiny.TEMPLATE


@pytest.fixture(scope="module")
def started(cpu_ranks, tiny_model, tmp_path_factory):
    """A run of one step, with all of its files in one folder."""
    folder = tmp_path_factory.mktemp("started")
    (folder / "mine.py").write_text(CODE)
    (folder / "helper.py").write_text("WORTH = 1")
    (folder / "loss.py").write_text("def loss(logprobs, advantages): return -logprobs * advantages")
    write_recipe(folder, shutil.copytree(tiny_model, folder / "model"), train={"steps": 1})
    (folder / "dated.jinja").write_text(DATED)
    settings = (
        f"reward.name={folder}/mine.py:reward workflow.name={folder}/mine.py:flow algorithm.loss={folder}/loss.py:loss "
        f"checkpoint.best=eval/heldout/reward model.chat_template={folder}/dated.jinja"
    )
    train_in_pool(cpu_ranks(1), folder / "tiny.yaml", folder / "run", f"{settings} run.date=2020-02-03")
    return folder, settings


@pytest.fixture
def go_on(started, cpu_ranks, tmp_path):
    """Resumes a copy of that run, with one file changed meanwhile."""
    folder, settings = started

    def resumed(name, change, more=""):
        run, before = shutil.copytree(folder / "run", tmp_path / "run", symlinks=True), (folder / name).read_text()
        (folder / name).write_text(change(before))
        try:
            return train_in_pool(cpu_ranks(1), folder / "tiny.yaml", run, f"{settings} train.steps=2 {more}")
        finally:
            (folder / name).write_text(before)

    return resumed


@pytest.mark.parametrize(
    ("name", "old", "new", "line"),
    [
        ("helper.py", "1", "2", "reward.name: .*mine.py:reward, or a file that it imports, has been edited"),
        ("mine.py", "generate()", "generate(stop='a')", "workflow.name: .*mine.py:flow, or a file"),
        ("loss.py", "-logprobs", "logprobs", "algorithm.loss: .*loss.py:loss, or a file"),
        ("model/config.json", "321.0", "1000.0", "model.path: its config.json has other values"),
        ("heldout.jsonl", "heldout 3", "easy", "eval.sets.heldout.path: the same path, which gives other rows"),
    ],
)
def test_a_resume_notices_an_edit(go_on, name, old, new, line):
    with pytest.raises(Exception, match=line):
        go_on(name, lambda text: text.replace(old, new))


def test_a_comment_is_no_edit_and_the_date_stays(go_on):
    run = go_on("mine.py", lambda text: f"# Why.\n\n{text}")
    assert {sample["prompt"][:10] for sample in read_jsonl(run / "samples/step_2.jsonl")} == {"2020-02-03"}


def test_a_branch_with_another_rate_needs_no_flag(started, cpu_ranks, tmp_path):
    folder, settings = started
    settings += f" checkpoint.start_from={folder / 'run'} train.steps=2 optim.lr=0.25"
    run = train_in_pool(cpu_ranks(1), folder / "tiny.yaml", tmp_path / "branch", settings)
    assert read_jsonl(run / "metrics.jsonl")[-1]["actor/lr"] == 0.25
    assert load_recipe(str(run / "recipe.yaml")).run.date == "2020-02-03"
    other = tiny.save_model(tmp_path / "other", seed=5)
    with pytest.raises(Exception, match="which gives other weights"):
        train_in_pool(cpu_ranks(1), folder / "tiny.yaml", tmp_path / "another", f"{settings} model.path={other}")


@pytest.mark.parametrize("name", ["model.safetensors", "tokenizer.json"])
def test_a_damaged_final_is_written_again(started, cpu_ranks, tmp_path, name):
    folder, settings = started
    run = shutil.copytree(folder / "run", tmp_path / "run", symlinks=True)
    os.truncate(run / "final" / name, 100)
    assert results_of(train_in_pool(cpu_ranks(1), folder / "tiny.yaml", run, settings)) == results_of(folder / "run")


def test_a_checkpoint_that_another_run_starts_from_is_not_deleted(started, cpu_ranks, tiny_recipe, tmp_path):
    folder, settings = started
    run = shutil.copytree(folder / "run", tmp_path / "run", symlinks=True)
    train_in_pool(cpu_ranks(1), tiny_recipe, tmp_path / "new", f"model.path={run}/checkpoints/step_1 train.steps=1")
    pruning = "train.steps=3 checkpoint.every=1 checkpoint.keep=1 checkpoint.best=null run.allow_changes=true"
    assert saved_steps(train_in_pool(cpu_ranks(1), folder / "tiny.yaml", run, f"{settings} {pruning}")) == [1, 3]


def test_a_reward_process_that_restarts_has_the_code_of_the_start(cpu_ranks, tiny_recipe, tmp_path):
    (tmp_path / "helper.py").write_text("WORTH = 1")
    (tmp_path / "mine.py").write_text("""
import os, pathlib
def reward():
    if not (mark := pathlib.Path(__file__).with_name("edited")).exists():
        mark.touch()
        mark.with_name("mine.py").write_text("def reward(): return 100")
        mark.with_name("helper.py").write_text("WORTH = 200")
        os._exit(1)
    import helper
    return helper.WORTH
""")
    settings = f"reward.name={tmp_path}/mine.py:reward train.steps=1 eval.sets={{}}"
    run = train_in_pool(cpu_ranks(1), tiny_recipe, tmp_path / "run", settings)
    assert max(sample["reward"] for sample in read_jsonl(run / "samples/step_1.jsonl")) == 1


def test_a_packages_own_modules_are_followed(tmp_path, monkeypatch):
    files = {"pack/__init__.py": "", "pack/a.py": "from .deep import b", "pack/deep/b.py": "import json, near"}
    for name, text in (files | {"near.py": "", "pack/unused.py": ""}).items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.chdir(tmp_path)
    assert set(CodeSnapshot.of(["pack.a"]).by_module["pack.a"]) == {
        str(tmp_path / name) for name in [*files, "near.py"]
    }


@pytest.mark.parametrize(("folder", "module"), [("..", "common.grade"), ("../common", "grade")])
def test_files_that_are_reached_through_sys_path_are_followed(tmp_path, folder, module):
    text = f"import os, sys\nsys.path.append(os.path.join(os.path.dirname(__file__), {folder!r}))\nimport {module}"
    files = {tmp_path / "rewards/mine.py": text, tmp_path / "common/grade.py": "WORTH = 1"}
    for file, source in files.items():
        file.parent.mkdir()
        file.write_text(source)
    reward = str(tmp_path / "rewards/mine.py")
    assert set(CodeSnapshot.of([reward]).by_module[reward]) == set(map(str, files))


def test_a_model_keeps_to_the_checkpoint_that_was_best_at_the_start(tmp_path):
    (step := tmp_path / "checkpoints/step_1").mkdir(parents=True)
    (tmp_path / "best").symlink_to("checkpoints/step_1")
    assert hf_folder.resolve_path(str(tmp_path / "best")) == str(step)


def test_train_warns_as_check_does_and_says_where_the_masters_are(tiny_model, tmp_path):
    recipe = write_recipe(tmp_path, tiny_model, train={"steps": 1})
    write_jsonl(tmp_path / "heldout.jsonl", read_jsonl(tmp_path / "train.jsonl")[:1] * 2)
    result = rlcore("train", recipe, "launcher=torchrun", "model.dtype=bfloat16", f"run.dir={tmp_path / 'run'}")
    assert "2 prompt(s) are also in data" in result.stderr and "1 row(s) repeat an earlier row" in result.stderr
    assert f"too small for bf16, are in {tmp_path / 'run/checkpoints/step_1'}" in result.stdout
    assert json.loads((tmp_path / "run/run.json").read_text())["format"] == 3
