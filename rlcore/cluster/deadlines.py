"""The deadline of each call to the ranks, and finding out where the ranks are when it has passed.

A rank that hangs cannot be reached through its launcher. So each one runs a `StackServer`, which says what the rank
is doing.
"""

import json
import socket
import sys
import threading
import traceback
from collections import defaultdict
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import NamedTuple

from rlcore.cluster.watchdog import this_process
from rlcore.config.schema.running import DeadlineConfig
from rlcore.core.sockets import PrivateServer

_METHODS = {
    "start": ("start", "build", "map", "load_state", "load_policy"),
    "rollout": ("open_channel", "generate"),
    "forward": ("forward", "policy_columns", "teach", "layer_outputs", "compute_loss"),
    "weight_sync": ("sync_weights",),
    "save": ("begin_saving", "is_saved", "end_saving", "save_policy", "save_trace"),
}
_SPLIT = "raise parallel.tp or parallel.pp, or set parallel.shard_parameters=true or optim.offload=true"
# Unless the size is stated, it would grow into whatever memory the other remedies free.
_SMALLER = (
    "lower train.max_tokens_per_microbatch: set it to half of the size that the run printed at its start. Once that "
    "key is set, you can also"
)
MEMORY_ADVICE = {
    "start": f"{_SPLIT}, or set train.offload=true, model.lora.rank or rollout.placement=separate",
    "rollout": "lower rollout.kv_cache_gib or rollout.max_batch_size, raise rollout.tp, or set train.offload=true",
    "forward": f"{_SMALLER} set train.offload=true, raise parallel.cp, or {_SPLIT}",
    "update": (
        f"{_SMALLER} set train.recompute=selective or true, or train.offload=true, raise parallel.cp, or {_SPLIT}"
    ),
    "weight_sync": "lower rollout.sync_bucket_mib or rollout.kv_cache_gib, or set train.offload=true",
    "save": "set checkpoint.overlap=false, or lower rollout.sync_bucket_mib",
}


class Deadline(NamedTuple):
    phase: str
    seconds: float

    @classmethod
    def of(cls, method: str, config: DeadlineConfig) -> "Deadline":
        return cls(phase_of(method), getattr(config, phase_of(method)))

    def __str__(self) -> str:
        return f"run.deadline.{self.phase}={self.seconds:g} seconds"


def phase_of(method: str) -> str:
    return next((phase for phase, methods in _METHODS.items() if method in methods), "update")


REPLY_SECONDS = 2.0
_FRAMES = 12


class Contact(NamedTuple):
    """How to reach a rank's `StackServer`."""

    address: str
    port: int
    secret: bytes
    process: str  # for messages


class Reply(NamedTuple):
    is_busy: bool
    stack: str | None  # None without a reply


class StackServer:
    """Made by the thread that does the rank's work."""

    def __init__(self, address: str) -> None:
        self._thread, self._is_busy = threading.get_ident(), False
        self._server = PrivateServer(address, self._reply)
        self.contact = Contact(address, self._server.port, self._server.secret, this_process())

    @contextmanager
    def busy(self) -> Iterator[None]:
        self._is_busy = True
        try:
            yield
        finally:
            self._is_busy = False

    def close(self) -> None:
        self._server.close()

    def _reply(self, connection: socket.socket) -> None:
        stack = traceback.format_stack(sys._current_frames().get(self._thread), _FRAMES)
        connection.sendall(json.dumps(Reply(self._is_busy, "".join(stack).rstrip())).encode())


def ask_for_stack(contact: Contact) -> Reply:
    """A process that is gone refuses at once. That is no hang, and its launcher reports it."""
    try:
        with socket.create_connection(contact[:2], REPLY_SECONDS) as connection, connection.makefile() as stream:
            connection.sendall(contact.secret)
            return Reply(*json.load(stream))
    except TimeoutError:
        return Reply(True, None)
    except (OSError, ValueError):
        return Reply(False, None)


def describe_hang(deadline: Deadline, contacts: Mapping[int, Contact]) -> str:
    """Names those of the ranks that are still at work or give no reply; if there are none, all of them."""
    with ThreadPoolExecutor(256) as threads:
        replies = dict(zip(contacts, threads.map(ask_for_stack, contacts.values()), strict=True))
    silent = [rank for rank, reply in replies.items() if reply.is_busy] or list(replies)
    by_stack: dict[str | None, list[int]] = defaultdict(list)
    for rank in silent:
        by_stack[replies[rank].stack].append(rank)
    lines = [overdue(deadline, silent)]
    for rank in by_stack.pop(None, []):
        lines.append(f"rank {rank}, {contacts[rank].process}, gives no stack: it is stopped, frozen or out of reach")
    for stack, ranks in sorted(by_stack.items(), key=lambda entry: len(entry[1])):  # the odd one out is the suspect
        lines.append(f"the stack of {_named(ranks)}:\n{stack}")
    return "\n".join(lines)


def overdue(deadline: Deadline, ranks: list[int]) -> str:
    advice = "if it is only slow, raise that deadline"
    return f"{_named(ranks)} did not answer in the {deadline.phase} phase within {deadline}; {advice}"


def _named(ranks: list[int]) -> str:
    return f"rank{'s' * (len(ranks) > 1)} {', '.join(map(str, ranks))}"
