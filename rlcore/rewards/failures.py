"""Why a sample has no reward, and whether its reply is to blame."""

import errno
from dataclasses import dataclass
from typing import TYPE_CHECKING
from urllib.error import URLError

from rlcore.core.user_code import users_traceback

if TYPE_CHECKING:  # it imports NumPy, which would triple the time that a reward's process takes to start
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
    """Raise it from a reward or a workflow when the reply is not to blame, as when a sandbox cannot start.

    The sample is then left out. After any other exception, it counts as wrong.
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
        if status := _http_status(error):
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


def _http_status(error: BaseException) -> int | None:
    for holder in (error, getattr(error, "response", None)):
        for name in ("status_code", "status"):
            if isinstance(status := getattr(holder, name, None), int) and 400 <= status < 600:
                return status
    return None
