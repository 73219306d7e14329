"""The errors that the command line shows as a message instead of a traceback."""

import difflib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from rlcore.core.urls import without_passwords


class UserError(Exception):
    """A mistake in the recipe, the data or the model. The message names the cause and the remedy."""

    def __init__(self, message: str) -> None:
        super().__init__(without_passwords(message))


class RunError(Exception):
    """A run that cannot go on. If another process failed, the message holds its traceback."""

    sign = "error"  # by which `rlcore doctor` knows its kind


class OutOfSync(RunError):
    """The engine does not hold the trainer's weights."""

    sign = "weight_sync"


class NotFinite(RunError):
    sign = "gradient_not_finite"


class SourceFailed(RunError):
    """No batch can be had. The ranks are well, so the last finished step can still be saved."""


class RankFailure(RunError):
    """A rank died, hung or crashed, through no fault of the user's. Starting the ranks anew may help."""


class Terminated(KeyboardInterrupt):
    """SIGTERM, raised so that it unwinds the way Ctrl-C does."""


@contextmanager
def blamed_on(key: str) -> Iterator[None]:
    """Name the recipe's key in the errors of code that serves several."""
    try:
        yield
    except UserError as error:
        raise UserError(f"{key}: {error}") from None


def suggest(word: str, known: Iterable[str]) -> str:
    """The end of a message about an unknown `word`: the nearest known one, or else all of them."""
    by_lowercase = {name.lower(): name for name in known}
    nearest = difflib.get_close_matches(word.lower(), by_lowercase, n=1)
    if nearest:
        return f"did you mean {by_lowercase[nearest[0]]}?"
    return f"choose from: {', '.join(by_lowercase.values())}"


def first_line(error: BaseException) -> str:
    """A library's error without the pages of advice that follow it."""
    return str(error).strip().partition("\n")[0] or type(error).__name__
