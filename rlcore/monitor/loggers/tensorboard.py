"""Metrics as TensorBoard's scalars, and samples as its text."""

import os
import textwrap
import time
from pathlib import Path
from typing import Any

from rlcore.core.files import writing
from rlcore.monitor.console import printable, warn
from rlcore.monitor.loggers.protocol import RunInfo, SampleRecord
from rlcore.monitor.metrics import Metrics


class TensorBoardLogger:
    """It writes the records itself, so that a resume can remove those of the steps that it repeats."""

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
