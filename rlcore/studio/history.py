"""A run's metrics as columns. Of a live run, only what it has added is read again."""

import io
import threading
from contextlib import suppress
from functools import lru_cache
from pathlib import Path

import pandas as pd
import pyarrow as pa
from pyarrow import json as arrow_json

from rlcore.core.errors import UserError
from rlcore.monitor.console import printable
from rlcore.run.log import METRICS_FILE, read_metrics


def history_of(run: Path) -> pd.DataFrame:
    """A row for each step, which is its index, and NaN where a step lacks a value. Callers must not change it."""
    return _reader(run).read()


class _Reader:
    def __init__(self, run: Path) -> None:
        self._run, self._lock = run, threading.Lock()  # each browser tab has a thread
        self._forget()

    def _forget(self) -> None:
        self._table, self._offset, self._last_line = _by_step(pd.DataFrame({"step": []})), 0, b""

    def read(self) -> pd.DataFrame:
        with self._lock:
            try:
                self._add(self._new_lines())
            except FileNotFoundError:
                self._forget()
            except OSError as error:
                raise UserError(f"cannot read {self._run / METRICS_FILE}: {error.strerror}") from None
            return self._table

    def _new_lines(self) -> bytes:
        with (self._run / METRICS_FILE).open("rb") as file:
            file.seek(self._offset - len(self._last_line))
            if file.read(len(self._last_line)) != self._last_line:  # a resume or a late evaluation has rewritten it
                self._forget()
                file.seek(0)
            added = file.read()
        return added[: added.rfind(b"\n") + 1]

    def _add(self, lines: bytes) -> None:
        if not lines:
            return
        if (added := _parsed(lines)) is None:  # the slow reader leaves damaged lines out
            table = _by_step(pd.DataFrame(read_metrics(self._run).rows or {"step": []}))
        else:
            table = pd.concat([self._table, added]) if len(self._table) else added
        self._table = table[~table.index.duplicated(keep="last")].sort_index()
        self._offset, self._last_line = self._offset + len(lines), lines[lines.rfind(b"\n", 0, -1) + 1 :]


@lru_cache(maxsize=64)
def _reader(run: Path) -> _Reader:
    return _Reader(run)


def _parsed(lines: bytes) -> pd.DataFrame | None:
    """None unless every line is a step with numbers."""
    with suppress(pa.ArrowException, KeyError, UnicodeError):
        table = arrow_json.read_json(io.BytesIO(lines))
        has_steps = table["step"].type == pa.int64() and not table["step"].null_count
        if has_steps and set(table.schema.types) <= {pa.int64(), pa.float64(), pa.null()}:
            return _by_step(table.to_pandas())
    return None


def _by_step(rows: pd.DataFrame) -> pd.DataFrame:
    return rows.astype({"step": "int64"}).set_index("step").astype("float64").rename(columns=printable)
