"""The calling convention of a reward: which arguments it gets, and what it may return."""

import inspect
import math
from dataclasses import dataclass, fields
from typing import Any, Literal, SupportsFloat

from rlcore.core.errors import UserError, suggest
from rlcore.core.user_code import load_function
from rlcore.tasks.builtin_rewards import BUILTIN_REWARDS

# What a reward needs of the answer column: nothing, any value, or text or a number to compare with.
AnswerNeed = Literal["nothing", "anything", "comparable"]


@dataclass(frozen=True)
class RewardInputs:
    """A reward is called by keyword with those of these that it names."""

    prompt: str
    response: str
    answer: Any
    row: dict[str, Any]
    messages: list[dict[str, Any]]
    finish_reason: str


_INPUTS = [field.name for field in fields(RewardInputs)]


class RewardFunction:
    def __init__(self, name: str, args: dict[str, Any]) -> None:
        self._is_builtin = ":" not in name
        if self._is_builtin and name not in BUILTIN_REWARDS:
            advice = suggest(name, BUILTIN_REWARDS)
            raise UserError(f"reward.name={name} is neither a built-in reward nor file.py:function; {advice}")
        self._function = BUILTIN_REWARDS[name] if self._is_builtin else load_function(name, "reward.name")
        self._args = args
        if inspect.iscoroutinefunction(self._function):
            raise UserError(f"reward.name={name} is async, which is not supported yet; call asyncio.run inside it")
        if clashes := [key for key in args if key in _INPUTS]:
            raise UserError(f"reward.args.{clashes[0]} would hide the sample's own {clashes[0]}; rename it")

        signature = inspect.signature(self._function)
        takes_all = any(parameter.kind is parameter.VAR_KEYWORD for parameter in signature.parameters.values())
        self._inputs = [key for key in _INPUTS if takes_all or key in signature.parameters]
        try:
            signature.bind(**dict.fromkeys(self._inputs), **args)
        except TypeError as error:
            raise UserError(
                f"reward.name={name} cannot be called: {error}; "
                f"it gets those of {', '.join(_INPUTS)} that it names, and all of reward.args"
            ) from None
        if self._is_builtin:
            self._function(response="1.0", answer="1")  # so that its imports do not count against the first deadline
        answer = signature.parameters.get("answer")
        self.answer_need: AnswerNeed = "nothing"
        if answer and answer.default is answer.empty:
            self.answer_need = "comparable" if self._is_builtin else "anything"

    def __call__(self, inputs: RewardInputs) -> tuple[float, dict[str, float]]:
        """The reward, and the further numbers to log."""
        result = self._function(**{key: getattr(inputs, key) for key in self._inputs}, **self._args)
        if not isinstance(result, dict):
            reward = _finite(result, "the reward")
            return reward, {"accuracy": reward} if self._is_builtin else {}
        numbers = {str(key): value for key, value in result.items() if _is_number(value)}
        if "score" in result:
            parts = {key: float(value) for key, value in numbers.items() if key != "score"}
            return _finite(result["score"], "the reward's score"), parts
        if not numbers or any(value is None for value in result.values()):
            raise TypeError(f"the reward returned {result!r}; without a score, it must hold numbers and no None")
        parts = {key: _finite(value, f"the reward's part {key!r}") for key, value in numbers.items()}
        return _finite(sum(parts.values()), "the reward"), parts


def _is_number(value: Any) -> bool:
    return isinstance(value, SupportsFloat) and not isinstance(value, str) and getattr(value, "ndim", 0) == 0


def _finite(value: Any, what: str) -> float:
    if not _is_number(value) or not math.isfinite(value):
        raise ValueError(f"{what} is {value!r}, not a finite number")
    return float(value)
