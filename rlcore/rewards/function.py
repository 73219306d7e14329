"""Calling a reward function with the arguments that it names: rlcore's own, verl's or TRL's.

`serve` runs in a reward's process. `pack_inputs` is the controller's side of the messages that it gets.
"""

import asyncio
import functools
import inspect
from array import array
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from types import ModuleType, SimpleNamespace
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

from rlcore.core.child_process import Channel
from rlcore.core.errors import UserError, first_line, suggest
from rlcore.core.user_code import load_function, signature_of
from rlcore.rewards.builtin import BUILTIN_REWARDS
from rlcore.rewards.results import Failure, Result, Value, checked_value, value_of

if TYPE_CHECKING:
    from rlcore.core.trajectory import TokenIds

_OWN = ("prompt", "response", "answer", "row", "messages", "finish_reason", "response_ids", "turn_texts")
# verl's arguments, each with the field of `RewardInputs` that it comes from.
_VERL = {"data_source": "data_source", "solution_str": "transcript", "ground_truth": "answer", "extra_info": "row"}
_TRL_LISTS = ("prompts", "completions", "completion_ids")
_TRL = (*_TRL_LISTS, "trainer_state", "log_metric", "log_extra")
_FIELDS_FOR_TRL = ("prompt", "row", "messages", "transcript", "prompt_messages", "step")

Fields = dict[str, Any]  # those of one `RewardInputs` that a function uses


@dataclass(frozen=True)
class RewardInputs:
    """All that a reward function may ask for about one sample."""

    prompt: str
    response: str  # the model's last turn
    answer: Any
    row: dict[str, Any]
    messages: list[dict[str, Any]]
    finish_reason: str
    response_ids: "TokenIds | Sequence[int]" = ()  # the model's own tokens, of all turns; functions get a list
    transcript: str = ""  # all that follows the prompt
    data_source: str = ""
    prompt_messages: int | None = None  # how many of `messages` are the prompt; None if the row's is plain text
    step: tuple[int, int] = (0, 0)  # the steps done, and all of the run's
    turn_texts: Sequence[str] = ("",)  # what the model wrote in each turn


class RequiredInputs(NamedTuple):
    """What a function's signature requires of the data, and of its calls."""

    # Of the answer column: nothing, any value, or text or a number to compare with.
    answer: Literal["nothing", "anything", "comparable"] = "nothing"
    columns: tuple[str, ...] = ()  # that the rows must have
    whole_group: bool = False  # it is called with lists, as in TRL
    fields: tuple[str, ...] = ()  # of `RewardInputs`; only these are sent to its process


def pack_inputs(inputs: RewardInputs, names: Sequence[str]) -> Fields:
    """Token ids travel as bytes: making and pickling a list of them would cost more than all the rest of a call."""
    fields = {name: getattr(inputs, name) for name in names}
    if (ids := fields.get("response_ids")) is not None:
        fields["response_ids"] = (ids.astype("i", copy=False) if hasattr(ids, "astype") else array("i", ids)).tobytes()
    return fields


def serve(parent: Channel) -> None:
    """Loads the functions, and replies with their needs or the text of an error. Then replies to each call."""
    with suppress(EOFError):
        code, specs = parent.receive()
        code.use()
        modules: dict[str, ModuleType] = {}
        try:
            functions = [RewardFunction(key, name, args, modules) for key, name, args in specs]
        except UserError as error:
            return parent.send(str(error))
        parent.send([function.needs for function in functions])
        while True:
            index, batch = parent.receive()
            parent.send(functions[index](batch))


class RewardFunction:
    """A built-in or a user's function. The names of its arguments say whose convention it follows."""

    def __init__(self, key: str, name: str, args: dict[str, Any], modules: dict[str, ModuleType]) -> None:
        """`key` is its block in the recipe. `modules` lets the functions of one file share its import."""
        is_builtin, label = ":" not in name, f"{key}.name={name}"
        if is_builtin and name not in BUILTIN_REWARDS:
            raise UserError(
                f"{label} is neither a built-in reward nor file.py:function; {suggest(name, BUILTIN_REWARDS)}"
            )
        self._function: Callable[..., Any]
        self._function = BUILTIN_REWARDS[name] if is_builtin else load_function(name, f"{key}.name", loaded=modules)
        self._args, signature = args, signature_of(self._function)
        named = {name: each for name, each in signature.parameters.items() if each.kind < each.VAR_KEYWORD}
        required = [
            name for name, each in named.items() if each.default is each.empty and each.kind != each.VAR_POSITIONAL
        ]
        self._named, self._has_kwargs = set(named), len(named) < len(signature.parameters)
        self._is_verl, is_trl = "solution_str" in named, not self._named.isdisjoint(_TRL_LISTS)
        offered = _TRL if is_trl else (*_OWN, *_VERL)
        if clashes := [name for name in args if name in offered]:
            raise UserError(f"{key}.args.{clashes[0]} would hide the sample's own {clashes[0]}; rename it")
        columns = tuple(name for name in required if name not in (*_TRL, *args)) if is_trl else ()
        try:
            signature.bind(**dict.fromkeys(name for name in (*offered, *columns) if name in named), **args)
        except TypeError as error:
            raise UserError(
                f"{label} cannot be called: {error}; it must take every argument in {key}.args. It can also take any "
                f"of {', '.join(_OWN)}. A verl function can take {', '.join(_VERL)}. A TRL function can take "
                f"{', '.join(_TRL_LISTS)} and the data's columns"
            ) from None

        if is_trl:
            has_ids = self._has_kwargs or "completion_ids" in named
            fields = (*_FIELDS_FOR_TRL, "response_ids") if has_ids else _FIELDS_FOR_TRL
            self.needs = RequiredInputs(columns=columns, whole_group=True, fields=fields)
        else:
            in_kwargs = (_VERL if self._is_verl else _OWN) if self._has_kwargs else ()
            self._wanted = [name for name in offered if name in named or name in in_kwargs]
            self.needs = RequiredInputs(fields=tuple(_VERL.get(name, name) for name in self._wanted))
            if "answer" in required or "ground_truth" in required:
                self.needs = self.needs._replace(answer="comparable" if is_builtin else "anything")
        if is_builtin:  # a trial call, so that its imports count against no deadline, and bad arguments show now
            try:
                self._score_sample(pack_inputs(RewardInputs("", "2/2", "1", {}, [], "stop"), self.needs.fields))
            except (TypeError, ValueError) as error:
                raise UserError(f"{key}.args do not fit {name}: {first_line(error)}") from None

    def __call__(self, batch: Sequence[Fields]) -> list[Result]:
        try:
            return self._score_group(batch) if self.needs.whole_group else list(map(self._score_sample, batch))
        except (Exception, asyncio.CancelledError) as error:
            return [Failure.raised(error)] * len(batch)

    def _score_sample(self, fields: Fields) -> Value:
        arguments = {name: fields[_VERL.get(name, name)] for name in self._wanted}
        if "response_ids" in arguments:
            arguments["response_ids"] = _token_list(fields)
        if "extra_info" in arguments:
            arguments["extra_info"] = fields["row"].get("extra_info") or {}
        return value_of(self._call(arguments), has_extra_info=self._is_verl)

    def _score_group(self, batch: Sequence[Fields]) -> list[Result]:
        logged: dict[str, float] = {}
        offered = _trl_arguments(batch, self.needs.columns, logged)
        returned = self._call(
            {name: value for name, value in offered.items() if self._has_kwargs or name in self._named}
        )
        results = returned.tolist() if hasattr(returned, "tolist") else returned
        if not isinstance(results, list | tuple) or len(results) != len(batch):
            raise TypeError(
                f"the reward returned {returned!r:.200}, not a list of {len(batch)}, one for each completion"
            )
        return [None if result is None else checked_value(result, logged) for result in results]

    def _call(self, arguments: dict[str, Any]) -> Any:
        result = self._function(**arguments | self._args)
        return _event_loop().run_until_complete(result) if inspect.isawaitable(result) else result


def _trl_arguments(batch: Sequence[Fields], columns: Sequence[str], logged: dict[str, float]) -> dict[str, Any]:
    """As in TRL, every column is a list, with None where a row lacks it. `log_metric` fills `logged`."""
    names = [name for each in batch for name in each["row"] if isinstance(name, str) and name != "prompt"]
    prompts, completions = [], []
    for each in batch:
        split = each["prompt_messages"]
        prompts.append(each["messages"][:split] if split else each["prompt"])
        completions.append(each["messages"][split:] if split else each["transcript"])
    done, steps = batch[0]["step"]
    return {name: [each["row"].get(name) for each in batch] for name in dict.fromkeys([*columns, *names])} | {
        "prompts": prompts,
        "completions": completions,
        "completion_ids": list(map(_token_list, batch)),
        "trainer_state": SimpleNamespace(global_step=done, max_steps=steps),
        "log_metric": lambda name, value: logged.update({str(name): float(value)}),
        "log_extra": lambda *_, **__: None,
    }


def _token_list(fields: Fields) -> list[int]:
    return array("i", fields.get("response_ids", b"")).tolist()


@functools.cache
def _event_loop() -> asyncio.AbstractEventLoop:
    """One for the life of the process, so that an HTTP client may keep its connections."""
    return asyncio.new_event_loop()
