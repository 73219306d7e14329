"""Metrics as TensorBoard scalars."""

import importlib.util
import os
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

from rlcore.core.files import writing
from rlcore.monitor.console import warn
from rlcore.monitor.metrics import Metrics


def tensorboard_log(folder: Path, last_kept: int) -> Callable[[int, Metrics], None]:
    """What the folder holds of steps after `last_kept` is removed."""
    if importlib.util.find_spec("tensorboard") is None:  # a cluster's image may lack it
        warn("TensorBoard is not installed, so metrics go to metrics.jsonl only")
        return lambda step, metrics: None
    with writing(folder):
        for file in folder.glob("events.out.tfevents.*"):
            os.truncate(file, _length_up_to(last_kept, file))
        folder.mkdir(exist_ok=True)
    return partial(_append, folder / f"events.out.tfevents.{time.time():.6f}")


def _append(file: Path, step: int, metrics: Metrics) -> None:
    """TensorBoard's own writer has a thread, which a full disk ends with a traceback."""
    from tensorboard.compat.proto.event_pb2 import Event
    from tensorboard.plugins.scalar.summary_v2 import scalar_pb
    from tensorboard.summary.writer.record_writer import RecordWriter

    event = Event(step=step, wall_time=time.time())
    for name, value in metrics.items():
        event.summary.MergeFrom(scalar_pb(name, float(value)))
    with writing(file), file.open("ab") as stream:
        if not stream.tell():
            RecordWriter(stream).write(Event(wall_time=time.time(), file_version="brain.Event:2").SerializeToString())
        RecordWriter(stream).write(event.SerializeToString())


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
