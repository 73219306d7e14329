"""The walk-throughs' files and commands, taken from the pages.

`make accept` runs them as written, and checks the output that the pages show. `make test-faults` shrinks them to the
tiny model.
"""

import json
import shutil

import pytest

from rlcore.config.load import load_recipe
from rlcore.formats.hf_folder import fetch
from tests.support import fork_server, tiny
from tests.support.runs import REWARD, read_jsonl
from tests.support.walkthrough import ROOT, Reader
from tools.shapes import SHAPES

pytestmark = pytest.mark.parametrize(
    "as_written",
    [
        pytest.param(False, id="shrunk", marks=pytest.mark.faults),
        pytest.param(True, id="as_written", marks=[pytest.mark.accept, pytest.mark.timeout(3600)]),
    ],
)


@pytest.fixture
def smollm2(as_written):
    return fetch("HuggingFaceTB/SmolLM2-135M-Instruct", weights=True) if as_written else None


@pytest.fixture
def reader(tmp_path, smollm2):
    return Reader(tmp_path, None if smollm2 else fork_server.variables())


@pytest.fixture
def small(tiny_model):
    return f"model.path={tiny_model} parallel.threads=1 train.steps=2 train.prompts_per_step=2 launcher=torchrun"


def steps_of(run):
    return [row for row in read_jsonl(run / "metrics.jsonl") if row["step"]]


def test_from_a_laptop_to_a_cluster(reader, as_written, small, smollm2, tmp_path, monkeypatch):
    qwen3 = tiny.save_tokenizer(tmp_path / "qwen3")
    for file in smollm2.glob("tokenizer*.json") if smollm2 else ():
        shutil.copy(file, qwen3)
    if smollm2:
        (qwen3 / "chat_template.jinja").unlink()  # it would come before the template in SmolLM2's own files
    (qwen3 / "config.json").write_text(json.dumps(SHAPES["qwen3_8b"]))
    one_rank = "parallel.tp=1 parallel.dp=1 parallel.sequence_parallel=false rollout.tp=1 rollout.kv_cache_gib=0.1"
    appended = {
        "rlcore plan": f"model.path={qwen3}",
        "rlcore rehearse": f"model.path={qwen3}" + ("" if as_written else " parallel.dp=1"),
        "sbatch": f"{small} {one_rank} rollout.max_new_tokens=8 eval.sets.test.max_rows=4",
    }
    shrunk = {"rlcore check": small, "rlcore train": small}
    missing = reader.follow("walk-cluster.md", appended if as_written else appended | shrunk)

    assert "The rehearsal has passed" in reader.output_of("rlcore rehearse")
    for name in ("laptop", "cluster"):
        run = reader.folder / "runs" / name
        assert len(steps_of(run)) == 2 and (run / "final/model.safetensors").exists()
    monkeypatch.chdir(reader.folder)
    recommended = reader.output_of("rlcore plan").partition("Recommended:")[2].split()
    assert load_recipe("large.yaml", recommended) == load_recipe("cluster.yaml")
    assert not (as_written and missing), missing


def test_training_an_agent(reader, as_written, small):
    shrunk = {"rlcore check": small, "rlcore train": f"{small} eval.sets.heldout.max_rows=2"}
    missing = reader.follow("walk-agent.md", {} if as_written else shrunk)

    run = reader.folder / "runs/agent"
    assert {(row["rollout/turns"], row["rollout/reward_failures"]) for row in steps_of(run)} == {(2, 0)}
    if as_written:
        first, *_, last = read_jsonl(run / "metrics.jsonl")
        assert last["eval/heldout/accuracy"] > first["eval/heldout/accuracy"] + 0.2
        assert not missing, missing


def test_a_change_to_the_algorithm(reader, as_written, small, tmp_path):
    (tmp_path / "reward.py").write_text(REWARD)  # a random model earns nothing from the task's own
    small += f" reward.name={tmp_path / 'reward.py'}:lowercase"
    shrunk = {"rlcore sweep": f"{small} eval.sets.heldout.max_rows=2", "rlcore train": small}
    missing = reader.follow("walk-algorithm.md", {} if as_written else shrunk)

    assert reader.output_of("python by_hand.py") in (ROOT / "docs/walk-algorithm.md").read_text()
    # The first step has the same samples in both trials, so only the estimator can make its gradient differ.
    one, other = (steps_of(file.parent)[0] for file in reader.folder.glob("runs/study/*/metrics.jsonl"))
    assert one["rollout/reward"] == other["rollout/reward"] and one["actor/grad_norm"] != other["actor/grad_norm"]
    assert all(0.5 < row["actor/token_weight"] < 1 for row in steps_of(reader.folder / "runs/damped"))
    assert not (as_written and missing), missing
