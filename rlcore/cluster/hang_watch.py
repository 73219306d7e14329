"""Deadlines under torchrun, where the controller hangs with its rank, so that only a thread can end the wait.

Rank 0 watches every call. Rank 1 watches rank 0, whose threads cannot report that it hangs with the GIL.
A frozen rank is found sooner, by its watchdog.
"""

import os
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NoReturn

from rlcore.cluster.call_phases import Deadline
from rlcore.cluster.giving_up import give_up_with_other_nodes
from rlcore.cluster.network import can_reach
from rlcore.cluster.roll_call import REPLY_SECONDS, Contact, Reply, ask, describe_hang

_TICK_SECONDS = 0.5  # ticks are counted, not the clock, so a job that is suspended as a whole misses no deadline


@dataclass
class _Wait:
    deadline: Deadline
    seconds: float = 0.0


class HangWatch:
    def __init__(self, rank: int, contacts: list[Contact], first: Deadline) -> None:
        self._contacts, self._closed = dict(enumerate(contacts)), threading.Event()
        self._call: _Wait | None = None
        self._last = first
        if rank < 2 and can_reach(contacts[rank].address, contacts[0].address):
            threading.Thread(target=self._watch_rank_0 if rank else self._watch_calls, daemon=True).start()

    @contextmanager
    def call(self, deadline: Deadline) -> Iterator[None]:
        self._call, self._last = _Wait(deadline), deadline
        try:
            yield
        finally:
            self._call = None

    def close(self) -> None:
        self._closed.set()

    def _watch_calls(self) -> None:
        while not self._closed.wait(_TICK_SECONDS):
            if call := self._call:
                if call.seconds >= call.deadline.seconds:
                    exit_from_thread(describe_hang(call.deadline, self._contacts))
                call.seconds += _TICK_SECONDS

    def _watch_rank_0(self) -> None:
        seconds = 0.0
        while not self._closed.wait(_TICK_SECONDS):
            is_mute = ask(self._contacts[0]) == Reply(True, None)
            seconds = seconds + _TICK_SECONDS + REPLY_SECONDS if is_mute else 0.0
            if seconds >= self._last.seconds:
                exit_from_thread(describe_hang(self._last, self._contacts))


def exit_from_thread(message: str) -> NoReturn:
    print(f"error: {message}", file=sys.stderr, flush=True)
    give_up_with_other_nodes()
    os._exit(1)
