"""Finding out where the ranks are when a deadline has passed.

A rank that hangs cannot be reached through its launcher. So a thread in each one listens on a port, and says what the
rank is doing to a connection that begins with its secret. The secret is part of the rank's `Contact`, which only the
launcher passes on.
"""

import hmac
import json
import secrets
import socket
import sys
import threading
import traceback
from collections import defaultdict
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from typing import NamedTuple

from rlcore.cluster.call_phases import Deadline
from rlcore.cluster.network import listen_on
from rlcore.cluster.watchdog import this_process

REPLY_SECONDS = 2.0
_FRAMES = 12


class Contact(NamedTuple):
    address: str
    port: int
    secret: bytes
    process: str  # for messages


class Reply(NamedTuple):
    is_busy: bool
    stack: str | None  # None without a reply


class Presence:
    """Made by the thread that does the rank's work."""

    def __init__(self, address: str) -> None:
        self._listener, self._thread, self._is_busy = listen_on(address), threading.get_ident(), False
        self.contact = Contact(address, self._listener.getsockname()[1], secrets.token_bytes(32), this_process())
        threading.Thread(target=self._serve, daemon=True).start()

    @contextmanager
    def busy(self) -> Iterator[None]:
        self._is_busy = True
        try:
            yield
        finally:
            self._is_busy = False

    def close(self) -> None:
        with suppress(OSError):
            self._listener.shutdown(socket.SHUT_RDWR)  # which ends the thread
        self._listener.close()

    def _serve(self) -> None:
        while self._listener.fileno() >= 0:
            with suppress(OSError, RuntimeError):  # a thread for each, so that a silent stranger holds nobody up
                threading.Thread(target=self._reply, args=(self._listener.accept()[0],), daemon=True).start()

    def _reply(self, connection: socket.socket) -> None:
        with suppress(OSError), connection, connection.makefile("rb") as stream:
            connection.settimeout(REPLY_SECONDS)
            if hmac.compare_digest(stream.read(len(self.contact.secret)), self.contact.secret):
                stack = traceback.format_stack(sys._current_frames().get(self._thread), _FRAMES)
                connection.sendall(json.dumps(Reply(self._is_busy, "".join(stack).rstrip())).encode())


def ask(contact: Contact) -> Reply:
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
        replies = dict(zip(contacts, threads.map(ask, contacts.values()), strict=True))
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
    advice = "if it is only slow, raise that"
    return f"{_named(ranks)} did not answer in the {deadline.phase} phase within {deadline}; {advice}"


def _named(ranks: list[int]) -> str:
    return f"rank{'s' * (len(ranks) > 1)} {', '.join(map(str, ranks))}"
