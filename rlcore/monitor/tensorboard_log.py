"""Metrics as TensorBoard scalars."""

import importlib.util
import os
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path

from rlcore.monitor.console import warn
from rlcore.monitor.metrics import Metrics


@contextmanager
def tensorboard_log(folder: Path, last_kept: int) -> Iterator[Callable[[int, Metrics], None]]:
    """What the folder holds of steps after `last_kept` is removed."""
    if importlib.util.find_spec("tensorboard") is None:  # a cluster's image may lack it
        warn("TensorBoard is not installed, so metrics go to metrics.jsonl only")
        yield lambda step, metrics: None
        return
    from tensorboard.summary import Writer

    for file in folder.glob("events.out.tfevents.*"):
        os.truncate(file, _length_up_to(last_kept, file))
    with closing(Writer(str(folder))) as writer:

        def log(step: int, metrics: Metrics) -> None:
            for name, value in metrics.items():
                writer.add_scalar(name, value, step)
            writer.flush()

        yield log


def _length_up_to(step: int, file: Path) -> int:
    """A record is 8 bytes of length, a checksum of 4, an event and its checksum. A kill may have torn the last."""
    from tensorboard.compat.proto.event_pb2 import Event

    data, end = file.read_bytes(), 0
    while (size := int.from_bytes(data[end : end + 8], "little")) and end + size + 16 <= len(data):
        if Event.FromString(data[end + 12 : end + 12 + size]).step > step:
            break
        end += size + 16
    return end
