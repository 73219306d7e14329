import json
import re
import threading

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from rlcore.config.load import load_recipe
from rlcore.core.errors import UserError
from rlcore.monitor import loggers
from rlcore.monitor.loggers import LoggerThread, logger_makers
from tests.support.records import run_log, scored_group
from tests.support.runs import read_jsonl, train_in_pool

LOGGERS = """
import json, sys

class Lines:
    def __init__(self, run_dir, run_id, resumed_at, name):
        self.file = open(run_dir / name, "a")
        self.write("start", run_id, resumed_at)

    def write(self, *words): print(json.dumps(words), file=self.file)
    def log(self, step, metrics): self.write("log", step, "actor/loss" in metrics)
    def log_samples(self, step, samples): self.write("samples", step, len({each["group"] for each in samples}))
    def close(self): self.file.close()

class Unborn:
    def __init__(self): raise OSError("no server")

class Exits:
    def log(self, step, metrics):
        metrics.clear()
        sys.exit("I give up")

def nothing(): ...
"""


@pytest.fixture
def mine(tmp_path):
    (tmp_path / "mine.py").write_text(LOGGERS)
    return tmp_path / "mine.py"


def test_a_users_logger_across_a_resume_beside_broken_ones(cpu_ranks, tiny_recipe, tmp_path, mine):
    settings = (
        f"log.custom=[{mine}:Exits,{mine}:Unborn,{mine}:Lines] log.args.name=lines log.samples_every=3 eval.sets={{}}"
    )
    for steps in (2, 3):
        run = train_in_pool(cpu_ranks(1), tiny_recipe, tmp_path / "run", f"{settings} train.steps={steps}")
    run_id = json.loads((run / "run.json").read_text())["id"]
    assert read_jsonl(run / "lines") == [
        *(["start", run_id, 0], ["samples", 1, 5], ["log", 1, True], ["log", 2, True]),
        *(["start", run_id, 2], ["samples", 3, 5], ["log", 3, True]),
    ]
    events = EventAccumulator(str(run / "tensorboard"), {"tensors": 0}).Reload().Tensors("samples")
    assert [event.step for event in events] == [1, 3]
    prompt = read_jsonl(run / "samples/step_3.jsonl")[0]["prompt"]
    assert f"\n\n    {prompt}\n\n" in events[1].tensor_proto.string_val[0].decode()


@pytest.mark.parametrize(
    ("name", "cause"), [("Unborn", "no server"), ("Exits", "I give up"), ("nothing", "no method log")]
)
def test_a_failure_is_one_warning(tmp_path, mine, capsys, name, cause):
    with run_log(tmp_path, f"log.custom=[{mine}:{name}]", "log.tensorboard=false") as log:
        for step in (1, 2):
            log.write_samples(step, [scored_group(0, [0, 1])], decode=str)
            log.write_metrics(step, {"a": step})
    error = capsys.readouterr().err
    assert error.count("warning:") == 1 and cause in error and len(read_jsonl(tmp_path / "metrics.jsonl")) == 2


def test_a_logger_that_hangs_is_waited_for_once_and_holds_a_bounded_queue(capsys, monkeypatch):
    monkeypatch.setattr(loggers, "MAX_WAITING", 5)
    release = threading.Event()
    logger = LoggerThread("slow", lambda: release.wait() and None)  # once released, there is none to call
    logger.catch_up(0.01)
    logger.catch_up(10_000)
    for step in range(20):
        logger.call("log", step, {})
    logger.close(0.01)
    assert re.fullmatch(r"warning: .* 5 calls behind.*\nwarning: .* has not finished .*\n", capsys.readouterr().err)
    assert logger._jobs.qsize() <= 7
    release.set()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ("log.custom=[Lines]", "must be file.py:Class"),
        ("log.custom=[{mine}:Line]", "did you mean Lines?"),
        ("log.custom=[{mine}:Lines]", "missing a required argument: 'name'"),
        ("log.custom=[{mine}:Exits] log.args.name=a", "log.args.name has no effect"),
        ("log.wandb.mode=offline", "has no effect: log.wandb.project is not set"),
    ],
)
def test_a_mistake_in_the_recipe_is_refused(mine, settings, message):
    with pytest.raises(UserError, match=re.escape(message)):
        logger_makers(load_recipe("quickstart", settings.format(mine=mine).split()).log)
