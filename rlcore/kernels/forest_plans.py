"""What attention works out about a pack is the same in every layer, so it is done once."""

import functools
from collections.abc import Callable, Hashable
from typing import TypeVar
from weakref import WeakKeyDictionary

from rlcore.core.forest import Forest

Plan = TypeVar("Plan")


def once_per_forest(make: Callable[..., Plan]) -> Callable[..., Plan]:
    """Like `functools.cache`, but a plan goes when its forest does. The forest is the first argument."""
    plans: WeakKeyDictionary[Forest, dict[Hashable, Plan]] = WeakKeyDictionary()

    @functools.wraps(make)
    def planned(forest: Forest, *arguments: Hashable) -> Plan:
        own = plans.setdefault(forest, {})
        if arguments not in own:
            own[arguments] = make(forest, *arguments)
        return own[arguments]

    return planned
