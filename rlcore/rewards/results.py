"""The result of calling a reward function or a workflow: its numbers, or a failure.

A function returns a number or a dict of numbers, which becomes a `Value`. A `Failure` says why there is none, and
whether the reply is to blame or a service was unavailable.
"""

import errno
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple, SupportsFloat
from urllib.error import URLError

from rlcore.core.user_code import users_traceback

if TYPE_CHECKING:  # it imports NumPy, which would slow the start of every reward process
    from rlcore.core.trajectory import FailureKind

# Each HTTP client has classes of its own, and none need be installed, so they are known by name. These are the
# standard library's, and those of requests, urllib3, httpx, aiohttp, and OpenAI's and Anthropic's clients.
_CONNECTION_ERRORS = {
    *("ConnectionError", "gaierror", "IncompleteRead", "ChunkedEncodingError", "MaxRetryError"),
    *("NetworkError", "ConnectTimeout", "PoolTimeout", "RemoteProtocolError", "ProxyError"),
    *("ClientConnectionError", "APIConnectionError"),
}
_NO_ROUTE = (errno.EHOSTUNREACH, errno.ENETUNREACH, errno.ENETDOWN)


class Unavailable(Exception):
    """Raise it from a reward or a workflow if the model's reply is not to blame, as when a sandbox cannot start.

    The sample is then left out of training. After any other exception, the sample counts as wrong.
    """


@dataclass(frozen=True)
class Failure:
    reason: str
    of: str = "the reward"
    kind: "FailureKind" = "error"

    @classmethod
    def raised(cls, error: BaseException, of: str = "the reward") -> "Failure":
        return cls(users_traceback(error), of, "unavailable" if _is_outage(error) else "error")

    def described(self, where: str) -> str:
        return f"{self.of} on {where}:\n{self.reason}"


def _is_outage(error: BaseException | None) -> bool:
    """Whether the error, or one that led to it, says that a service is down or overloaded."""
    seen = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        if isinstance(error, BaseExceptionGroup):
            return all(map(_is_outage, error.exceptions))
        if status := http_status(error):
            return status == 429 or status >= 500
        if isinstance(error, Unavailable) or _is_connection_error(error):
            return True
        error = error.__cause__ or (None if error.__suppress_context__ else error.__context__)
    return False


def _is_connection_error(error: BaseException) -> bool:
    if isinstance(error, BrokenPipeError):  # usually the model's own program, which has ended without reading its input
        return False
    if isinstance(error, URLError):  # urllib wraps only what goes wrong before the request is sent
        return isinstance(error.reason, OSError)
    is_named = any(kind.__name__ in _CONNECTION_ERRORS for kind in type(error).__mro__)
    return is_named or (isinstance(error, OSError) and error.errno in _NO_ROUTE)


def http_status(error: BaseException) -> int | None:
    for holder in (error, getattr(error, "response", None)):
        for name in ("status_code", "status"):
            if isinstance(status := getattr(holder, name, None), int) and 400 <= status < 600:
                return status
    return None


MAX_REWARD = 1e15  # its square, as in a gradient's norm, must still fit into fp32
_MAX_LOGGED = 1e38  # loggers keep fp32
_ACCURACIES = ("acc", "accuracy", "partial_accuracy", "format_accuracy")


class Value(NamedTuple):
    reward: float
    parts: dict[str, float]  # further numbers, as in a `Score`
    turn_rewards: list[float] | dict[int, float] | None = None  # for every turn, or by the turn's number

    def for_each_turn(self, turns: int) -> list[float]:
        """Empty if it has no rewards for turns. Raises ValueError if they do not fit an episode of that many."""
        given = self.turn_rewards
        if isinstance(given, list) and len(given) != turns:
            raise ValueError(f"turn_rewards has {len(given)} entries, but the model had {turns} turn(s)")
        if not isinstance(given, dict):
            return given or []
        if unknown := [number for number in given if not 0 <= number < turns]:
            raise ValueError(f"turn_rewards names turn {unknown[0]}, but the model had only turns 0 to {turns - 1}")
        return [given.get(number, 0.0) for number in range(turns)]


Result = Value | Failure | None  # None: the function does not apply to the sample


def checked_value(
    result: Any, logged: Mapping[str, float] | None = None, of: str = "the reward", turns: int | None = None
) -> Value | Failure:
    """`logged` has further parts, which the result's own replace. With `turns`, it lists each turn's reward."""
    try:
        value = value_of(result)
        if turns is not None:
            value = value._replace(turn_rewards=value.for_each_turn(turns))
    except (TypeError, ValueError) as error:
        return Failure(str(error), of)
    return value._replace(parts=_measured(logged or {}) | value.parts)


def value_of(result: Any, *, has_extra_info: bool = False) -> Value:
    """Raises TypeError or ValueError for what cannot be used.

    With `has_extra_info`, as under verl's convention, a dict may hold any object beside its score.
    """
    if not isinstance(result, Mapping):
        return Value(usable(result, "the reward"), {})
    if isinstance(given := _as_list(result.get("turn_rewards")), list | Mapping):
        rest = {key: value for key, value in result.items() if key != "turn_rewards"}
        return value_of(rest or 0, has_extra_info=has_extra_info)._replace(turn_rewards=_turn_rewards(given))
    others = {str(key): value for key, value in result.items() if key != "score"}
    for key, value in others.items():
        is_a_note = isinstance(value, str) or (has_extra_info and "score" in result)
        if not (value is None or _is_number(value) or (is_a_note and key not in _ACCURACIES)):
            raise TypeError(f"the reward's part {key!r} is {_shown(value)}, and must be a single number")
    numbers = {key: value for key, value in others.items() if _is_number(value)}
    if "score" in result:
        parts = _measured(numbers)
        as_verl_names_it = {"accuracy": parts["acc"]} if "acc" in parts else {}
        return Value(usable(result["score"], "the reward's score"), as_verl_names_it | parts)
    if not numbers or any(value is None for value in others.values()):
        raise TypeError(
            f"the reward returned {_shown(result)}; a dict without the key `score` must hold at least one number, and "
            "no None"
        )
    parts = {key: usable(value, f"the reward's part {key!r}") for key, value in numbers.items()}
    return Value(usable(sum(parts.values()), "the reward"), parts)


def _as_list(value: Any) -> Any:
    return list(value) if isinstance(value, tuple) else value.tolist() if hasattr(value, "tolist") else value


def _turn_rewards(given: list[Any] | Mapping[Any, Any]) -> list[float] | dict[int, float]:
    """JSON writes the numbers of turns as text."""
    if isinstance(given, list):
        return [0.0 if each is None else usable(each, "an entry of turn_rewards") for each in given]
    if wrong := [key for key in given if not str(key).isdecimal()]:
        raise TypeError(
            f"turn_rewards has the key {_shown(wrong[0])}, and its keys must be turn numbers, counted from 0"
        )
    return {int(key): usable(value, f"the reward of turn {key}") for key, value in given.items()}


def usable(value: Any, what: str) -> float:
    """A number that training can use."""
    if not _is_number(value) or not _is_within(value, MAX_REWARD):
        raise ValueError(f"{what} is {_shown(value)}, not a finite number between {-MAX_REWARD:g} and {MAX_REWARD:g}")
    return float(value)


def _measured(numbers: Mapping[str, Any]) -> dict[str, float]:
    """A part that is only logged may be NaN for a sample, as the mean of an empty list is. It then has no value."""
    return {key: float(value) for key, value in numbers.items() if _is_within(value, _MAX_LOGGED)}


def _is_number(value: Any) -> bool:
    return isinstance(value, SupportsFloat) and not isinstance(value, str) and getattr(value, "ndim", 0) == 0


def _is_within(value: SupportsFloat, bound: float) -> bool:
    try:
        return abs(float(value)) <= bound
    except OverflowError:  # Python's integers have no limit
        return False


def _shown(value: Any) -> str:
    return f"{value!r:.200}"
