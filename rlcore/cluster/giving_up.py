"""Telling the other torchrun nodes that this one will not restart. They would restart, and wait for it in vain."""

import os
from contextlib import suppress
from datetime import timedelta

import torch.distributed as dist

from rlcore.core import torchrun

_KEY = "rlcore/given_up"


def announce_giving_up() -> None:
    if _concerns_other_nodes():
        with suppress(RuntimeError):
            _store().set(_KEY, "")


def give_up_with_other_nodes() -> None:
    """Node 0 holds the store, so without one there is nothing to restart with."""
    if _concerns_other_nodes():
        with suppress(RuntimeError):
            if not _store().check([_KEY]):
                return
        torchrun.prevent_restart()


def _concerns_other_nodes() -> bool:
    return torchrun.max_restarts() > 0 and int(os.environ.get("GROUP_WORLD_SIZE", 1)) > 1


def _store() -> dist.TCPStore:
    """A connection of its own: another thread may be waiting on the job's."""
    return dist.TCPStore(os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]), timeout=timedelta(seconds=3))
