"""Where metrics and samples go besides the run's own files: TensorBoard, Weights & Biases, and users' loggers."""

import copy
import importlib.util
import os
import queue
import textwrap
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, fields
from functools import partial
from pathlib import Path
from typing import Any, Protocol

from rlcore.algorithms.formula import Formula
from rlcore.config.schema.running import LogConfig, WandbConfig
from rlcore.core.errors import RunError, UserError
from rlcore.core.files import writing
from rlcore.core.user_code import users_traceback
from rlcore.monitor.console import printable, say, warn
from rlcore.monitor.metrics import Metrics

SampleRecord = dict[str, Any]  # a line of samples/step_N.jsonl
Makers = dict[str, Callable[["RunInfo"], "Logger"]]  # by the logger's name

CATCH_UP_SECONDS, CLOSE_SECONDS = 5.0, 60.0
MAX_WAITING = 2000  # calls
_WANDB_COLUMNS = ("group", "reward", "finish_reason", "prompt", "response")


@dataclass(frozen=True)
class RunInfo:
    """A user's logger gets those of these that it names."""

    run_dir: Path
    run_id: str  # the same after a resume
    recipe: dict[str, Any]
    resumed_at: int  # 0 for a new run


class Logger(Protocol):
    """It may also have `log_samples(step, samples)` and `close()`."""

    def log(self, step: int, metrics: Metrics) -> None: ...


_INPUTS = [field.name for field in fields(RunInfo)]


def logger_makers(config: LogConfig) -> Makers:
    """Refuses what is wrong in the recipe. Whatever fails later is only a warning."""
    makers: Makers = {}
    if config.tensorboard and importlib.util.find_spec("tensorboard"):
        makers["TensorBoard"] = TensorBoardLogger
    elif config.tensorboard:  # a cluster's image may lack it
        warn("TensorBoard is not installed, so the run has no tensorboard/")
    if config.wandb.project:
        if not getattr(importlib.util.find_spec("wandb"), "origin", None):  # a folder of its logs is no package
            raise UserError("log.wandb.project needs Weights & Biases; run `pip install wandb`")
        makers["W&B"] = partial(WandbLogger, config.wandb)
    for reference in config.custom:
        if ":" not in reference:
            raise UserError(f"log.custom={reference} must be file.py:Class or package.module:Class")
    own = [Formula("log.custom", reference, {}, _INPUTS, config.args) for reference in config.custom]
    for name in config.args:
        if name in _INPUTS:
            raise UserError(
                f"log.args.{name} would hide the built-in {name}, an argument that rlcore passes itself; rename yours"
            )
        if not any(each.takes(name) for each in own):
            raise UserError(f"log.args.{name} has no effect: none of log.custom has such an argument")
    for number, each in enumerate(own, start=1):  # two objects may have one name
        makers[f"{each.name} ({number})" if each.name in makers else each.name] = partial(_users_logger, each)
    return makers


def _users_logger(make: Formula, run: RunInfo) -> Logger:
    logger: Logger = make(vars(run))
    if not hasattr(logger, "log"):
        raise UserError(f"{make.label} gave {logger!r:.80}, which has no method log(step, metrics)")
    return logger


class Loggers:
    """All loggers of a run, fed together."""

    def __init__(self, config: LogConfig, makers: Makers, run: RunInfo) -> None:
        self._config = config
        self._all = [LoggerThread(name, partial(make, run)) for name, make in makers.items()]

    def log(self, step: int, metrics: Metrics) -> None:
        for logger in self._all:
            logger.call("log", step, {name: float(value) for name, value in metrics.items()})

    def log_samples(self, step: int, total: int, record_at: Callable[[int], SampleRecord]) -> None:
        """Logs a few of the samples, spread evenly so that they answer different prompts."""
        count = min(self._config.samples, total)
        if count and (step == 1 or step % self._config.samples_every == 0):
            for logger in self._all:
                logger.call("log_samples", step, [record_at(at * total // count) for at in range(count)])

    def catch_up(self) -> None:
        for logger in self._all:
            logger.catch_up(CATCH_UP_SECONDS)

    def close(self) -> None:
        for logger in self._all:
            logger.close(CLOSE_SECONDS)


class LoggerThread:
    """Runs one logger in a thread of its own, so that neither its errors nor its waits reach the run."""

    def __init__(self, name: str, make: Callable[[], Logger]) -> None:
        self._name, self._make = name, make
        self._logger: Logger | None = None
        self._jobs: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._warned: set[str] = set()
        self._caught_up = threading.Event()
        self._caught_up.set()
        self._jobs.put(self._start)
        self._thread = threading.Thread(target=self._work, name=f"logger {name}", daemon=True)
        self._thread.start()

    def call(self, method: str, *arguments: Any) -> None:
        if self._jobs.qsize() >= MAX_WAITING:
            return self._warn_once("behind", f"is {MAX_WAITING} calls behind, so it misses steps")
        own = copy.deepcopy(arguments)
        self._jobs.put(lambda: self._call(method, own))

    def catch_up(self, seconds: float) -> None:
        """Wait for the queued calls, unless the logger is still behind from the last wait."""
        if self._caught_up.is_set():
            self._caught_up.clear()
            self._jobs.put(self._caught_up.set)
            self._caught_up.wait(seconds)

    def close(self, seconds: float) -> None:
        self._jobs.put(lambda: self._call("close", ()))
        self._jobs.put(None)
        self._thread.join(seconds)
        if self._thread.is_alive():
            self._warn_once("late", f"has not finished within {seconds:g} seconds, and may lack the last steps")

    def _start(self) -> None:
        self._logger = self._make()

    def _call(self, method: str, arguments: tuple[Any, ...]) -> None:
        if self._logger is not None and (method == "log" or hasattr(self._logger, method)):
            getattr(self._logger, method)(*arguments)

    def _work(self) -> None:
        for job in iter(self._jobs.get, None):
            try:
                job()
            except BaseException as error:  # also a library's sys.exit
                outcome = "goes on without it" if self._logger is None else "goes on, and keeps calling it"
                self._warn_once("failed", f"has failed; the run {outcome}:\n{users_traceback(error)}")

    def _warn_once(self, kind: str, text: str) -> None:
        if kind not in self._warned:
            self._warned.add(kind)
            warn(f"the logger {self._name} {text}")


class TensorBoardLogger:
    """Metrics as scalars, and samples as text.

    It writes the records itself, because TensorBoard's writer cannot remove those of the steps that a resume repeats.
    """

    def __init__(self, run: RunInfo) -> None:
        folder = run.run_dir / "tensorboard"
        with writing(folder):
            for file in folder.glob("events.out.tfevents.*"):
                os.truncate(file, _length_up_to(run.resumed_at or -1, file))
            folder.mkdir(exist_ok=True)
        self._file = folder / f"events.out.tfevents.{time.time():.6f}"

    def log(self, step: int, metrics: Metrics) -> None:
        from tensorboard.plugins.scalar.summary_v2 import scalar_pb

        self._append(step, [scalar_pb(name, value) for name, value in metrics.items()])

    def log_samples(self, step: int, samples: list[SampleRecord]) -> None:
        from tensorboard.plugins.text.summary_v2 import text_pb

        self._append(step, [text_pb("samples", "\n\n".join(map(_as_markdown, samples)))])

    def _append(self, step: int, summaries: list[Any]) -> None:
        from tensorboard.compat.proto.event_pb2 import Event
        from tensorboard.summary.writer.record_writer import RecordWriter

        event = Event(step=step, wall_time=time.time())
        for summary in summaries:
            event.summary.MergeFrom(summary)
        with writing(self._file), self._file.open("ab") as stream:
            header = [] if stream.tell() else [Event(wall_time=time.time(), file_version="brain.Event:2")]
            for each in [*header, event]:
                RecordWriter(stream).write(each.SerializeToString())


def _as_markdown(sample: SampleRecord) -> str:
    """Indented text is shown as it is."""
    prompt, response = (textwrap.indent(printable(sample[name]), "    ") for name in ("prompt", "response"))
    reward = "none" if sample["reward"] is None else f"{sample['reward']:.4g}"
    return (
        f"**Group {sample['group']}**\n\n{prompt}\n\nReward {reward}, ended by {sample['finish_reason']}:\n\n{response}"
    )


def _length_up_to(step: int, file: Path) -> int:
    """A record is 8 bytes of length, a checksum of 4, an event and its checksum. The last may be torn."""
    from google.protobuf.message import DecodeError  # type: ignore[import-untyped]
    from tensorboard.compat.proto.event_pb2 import Event

    data, end = file.read_bytes(), 0
    while (size := int.from_bytes(data[end : end + 8], "little")) and end + size + 16 <= len(data):
        try:
            if Event.FromString(data[end + 12 : end + 12 + size]).step > step:
                break
        except DecodeError:
            warn(f"{file} is damaged, so TensorBoard lacks its later steps; metrics.jsonl has them")
            break
        end += size + 16
    return end


class WandbLogger:
    """A resumed run goes on in the same run at Weights & Biases."""

    def __init__(self, config: WandbConfig, run: RunInfo) -> None:
        os.environ.setdefault("WANDB_ERROR_REPORTING", "false")  # else even an offline run reports to W&B
        import wandb

        settings = wandb.Settings(
            console="off",
            silent=True,
            # The command line may hold a database's password; the rest is about the controller's machine alone.
            x_disable_meta=True,
            x_disable_stats=True,
            x_disable_machine_info=True,
            disable_git=True,
        )
        mode = config.mode or wandb.setup(settings).settings.mode
        is_online = mode not in ("offline", "dryrun", "disabled")
        if is_online and not wandb.login(prompt=False, verify=False):
            raise RunError("there is no API key; run `wandb login`, or set log.wandb.mode=offline")
        self._run = wandb.init(
            project=config.project,
            entity=config.entity,
            name=config.name or run.run_dir.name,
            group=config.group,
            tags=config.tags,
            mode=mode,  # type: ignore[arg-type]
            id=run.run_id,
            resume="allow" if is_online else None,
            dir=run.run_dir,
            config=run.recipe,
            allow_val_change=True,
            reinit="create_new",  # the calling program may have a run of its own
            settings=settings,
        )
        # W&B drops what is logged at an earlier step of its own, and a resume repeats steps.
        self._run.define_metric("*", step_metric="step")
        if is_online:
            say(f"W&B     {self._run.url}")

    def log(self, step: int, metrics: Metrics) -> None:
        self._run.log({"step": step, **metrics})

    def log_samples(self, step: int, samples: list[SampleRecord]) -> None:
        import wandb

        rows = [[_cell(sample[name]) for name in _WANDB_COLUMNS] for sample in samples]
        self._run.log({"step": step, "samples": wandb.Table(list(_WANDB_COLUMNS), rows)})

    def close(self) -> None:
        self._run.finish()


def _cell(value: object) -> object:
    return printable(value) if isinstance(value, str) else value
