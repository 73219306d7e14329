"""Calling one reward function with the arguments that it names."""

import asyncio
import functools
import inspect
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any, Literal, NamedTuple

from rlcore.core.errors import UserError, first_line, suggest
from rlcore.core.user_code import load_function
from rlcore.rewards.builtin import BUILTIN_REWARDS
from rlcore.rewards.conventions import OWN, TRL, VERL, RewardInputs, batch_arguments, sample_arguments
from rlcore.rewards.failures import Failure
from rlcore.rewards.values import Result, Value, checked_value, value_of


class Needs(NamedTuple):
    # Of the answer column: nothing, any value, or text or a number to compare with.
    answer: Literal["nothing", "anything", "comparable"] = "nothing"
    columns: tuple[str, ...] = ()
    whole_group: bool = False


class RewardFunction:
    """Its arguments' names say whose convention it follows."""

    def __init__(self, key: str, name: str, args: dict[str, Any], loaded: dict[str, ModuleType] | None = None) -> None:
        is_builtin, label = ":" not in name, f"{key}.name={name}"
        if is_builtin and name not in BUILTIN_REWARDS:
            raise UserError(
                f"{label} is neither a built-in reward nor file.py:function; {suggest(name, BUILTIN_REWARDS)}"
            )
        self._function: Callable[..., Any]
        self._function = BUILTIN_REWARDS[name] if is_builtin else load_function(name, f"{key}.name", loaded=loaded)
        self._args, signature = args, inspect.signature(self._function)
        named = {name: each for name, each in signature.parameters.items() if each.kind < each.VAR_KEYWORD}
        required = [
            name for name, each in named.items() if each.default is each.empty and each.kind != each.VAR_POSITIONAL
        ]
        self._takes_all, self._named = len(named) < len(signature.parameters), set(named)
        is_batch = not self._named.isdisjoint(TRL[:3])
        offered = TRL if is_batch else (*OWN, *VERL)
        if clashes := [name for name in args if name in offered]:
            raise UserError(f"{key}.args.{clashes[0]} would hide the sample's own {clashes[0]}; rename it")
        columns = tuple(name for name in required if name not in (*TRL, *args)) if is_batch else ()
        self._for_all = VERL if "solution_str" in named else OWN  # what **kwargs gets
        try:
            signature.bind(**dict.fromkeys(name for name in (*offered, *columns) if name in named), **args)
        except TypeError as error:
            raise UserError(
                f"{label} cannot be called: {error}; it gets all of {key}.args, and those that it names of "
                f"{', '.join(OWN)}; or verl's {', '.join(VERL)}; or TRL's {', '.join(TRL[:3])} and columns"
            ) from None
        self.needs = Needs("nothing", columns, is_batch)
        if not is_batch and {"answer", "ground_truth"} & set(required):
            self.needs = Needs("comparable" if is_builtin else "anything")
        if is_builtin:  # so that its imports do not count against the first deadline, and bad arguments show now
            try:
                self._one(RewardInputs("", "2/2", "1", {}, [], "stop"))
            except (TypeError, ValueError) as error:
                raise UserError(f"{key}.args do not fit {name}: {first_line(error)}") from None

    def __call__(self, batch: Sequence[RewardInputs]) -> list[Result]:
        try:
            return self._many(batch) if self.needs.whole_group else [self._one(inputs) for inputs in batch]
        except (Exception, asyncio.CancelledError) as error:
            return [Failure.raised(error)] * len(batch)

    def _one(self, inputs: RewardInputs) -> Value:
        wanted = self._named.union(self._for_all * self._takes_all)
        returned = self._call({name: own for name, own in sample_arguments(inputs).items() if name in wanted})
        return value_of(returned, has_extra_info=self._for_all is VERL)

    def _many(self, batch: Sequence[RewardInputs]) -> list[Result]:
        logged: dict[str, float] = {}
        arguments = batch_arguments(batch, self.needs.columns, logged)
        returned = self._call({name: own for name, own in arguments.items() if self._takes_all or name in self._named})
        results = returned.tolist() if hasattr(returned, "tolist") else returned
        if not isinstance(results, list | tuple) or len(results) != len(batch):
            raise TypeError(
                f"the reward returned {returned!r:.200}, not a list of {len(batch)}, one for each completion"
            )
        return [None if result is None else checked_value(result, logged) for result in results]

    def _call(self, arguments: dict[str, Any]) -> Any:
        result = self._function(**arguments | self._args)
        return _event_loop().run_until_complete(result) if inspect.isawaitable(result) else result


@functools.cache
def _event_loop() -> asyncio.AbstractEventLoop:
    """One for the life of the process, so that an HTTP client may keep its connections."""
    return asyncio.new_event_loop()
