"""Metrics as TensorBoard scalars."""

import importlib.util
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path

from rlcore.monitor.console import warn
from rlcore.monitor.metrics import Metrics


@contextmanager
def tensorboard_log(folder: Path) -> Iterator[Callable[[int, Metrics], None]]:
    if importlib.util.find_spec("tensorboard") is None:  # a cluster's image may lack it
        warn("TensorBoard is not installed, so metrics go to metrics.jsonl only")
        yield lambda step, metrics: None
        return
    from tensorboard.summary import Writer

    with closing(Writer(str(folder))) as writer:

        def log(step: int, metrics: Metrics) -> None:
            for name, value in metrics.items():
                writer.add_scalar(name, value, step)
            writer.flush()

        yield log
