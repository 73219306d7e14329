"""Cutting a sequence into runs of a bounded size."""

from collections.abc import Callable, Iterable
from typing import TypeVar

Item = TypeVar("Item")


def runs_within(limit: int, items: Iterable[Item], size_of: Callable[[Item], int]) -> list[list[Item]]:
    """In order. An item over the limit is a run of its own."""
    runs: list[list[Item]] = []
    room = 0
    for item in items:
        if (size := size_of(item)) > room:
            runs.append([])
            room = limit
        runs[-1].append(item)
        room -= size
    return runs
