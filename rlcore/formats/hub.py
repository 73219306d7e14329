"""The Hugging Face Hub: which commit a run has taken from a repository, and why one cannot be had."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from datetime import date
from pathlib import Path
from typing import NamedTuple

import yaml
from huggingface_hub import constants, errors
from huggingface_hub.utils import disable_progress_bars

from rlcore.core.errors import UserError, first_line
from rlcore.formats.checkpoint import RECIPE_FILE

_LOG_IN = "run `hf auth login`, or set HF_TOKEN"


class Repository(NamedTuple):
    name: str
    revision: str | None = None  # a branch, a tag or a commit; None is the main branch
    is_data_set: bool = False

    @property
    def url_path(self) -> str:
        return f"datasets/{self.name}" if self.is_data_set else self.name

    def entry(self, commit: str) -> str:
        """Its line in `run.commits`, such as `datasets/openai/gsm8k@main=e53f048...`."""
        return f"{self.url_path}@{self.revision or 'main'}={commit}"

    def commit_in(self, commits: Sequence[str]) -> str | None:
        start = self.entry("")
        return next((entry.removeprefix(start) for entry in commits if entry.startswith(start)), None)

    def pinned(self, commits: Sequence[str]) -> str | None:
        """The revision to fetch."""
        return self.commit_in(commits) or self.revision


class Recorded(NamedTuple):
    commits: list[str]
    model_revision: str | None
    date: str | None


def recorded_in(folder: Path) -> Recorded:
    """What the recipe in a run's or a checkpoint's folder has pinned. Whoever loads it reports its faults."""
    with suppress(OSError, ValueError, yaml.YAMLError):
        match yaml.safe_load((file := folder / RECIPE_FILE).read_bytes()):
            case {"run": dict(run), "model": dict(model)}:
                # A run that has recorded no date saw the one on which it wrote this file.
                day = run.get("date") or date.fromtimestamp(file.stat().st_mtime)
                return Recorded(list(map(str, run.get("commits") or [])), model.get("revision"), str(day))
    return Recorded([], None, None)


@contextmanager
def fetching(repository: Repository, *, shows_progress: bool = False) -> Iterator[None]:
    try:
        with nullcontext() if shows_progress else disable_progress_bars():
            yield
    except Exception as error:  # the hub client passes on the errors of whichever HTTP library it uses
        raise not_fetched(repository, error) from None


def not_fetched(repository: Repository, error: BaseException) -> UserError:
    local = "is not a file" if repository.is_data_set else "is not a folder"
    return UserError(
        f"{repository.name} {local}, and could not be fetched from Hugging Face: {_cause(repository, error)}"
    )


def _cause(repository: Repository, error: BaseException) -> str:
    """The first line of the client's message is only the HTTP status, and it wraps some errors in others."""
    chain = [error]
    while cause := chain[-1].__cause__:
        chain.append(cause)

    def has(kind: type[BaseException]) -> bool:
        return any(isinstance(each, kind) for each in chain)

    kind = "data set" if repository.is_data_set else "model"
    page = f"{constants.ENDPOINT}/{repository.url_path}"
    uncached = f"the cache lacks {f'its revision {repository.revision}' if repository.revision else 'it'}"
    # `datasets` raises one error type for gated and missing data sets, without the cause, so only its text tells.
    if has(errors.GatedRepoError) or "is a gated dataset" in str(error):
        return f"it is gated; ask for access at {page}, and then {_LOG_IN}"
    if has(errors.RevisionNotFoundError):
        return f"it has no branch, tag or commit {repository.revision or 'main'}; see {page} for a revision"
    if has(errors.RepositoryNotFoundError):
        return f"there is no such {kind}, or it is private; check the name, and for a private one {_LOG_IN}"
    if has(errors.RemoteEntryNotFoundError) and not repository.is_data_set:
        return f"it has no config.json, so transformers cannot load it as a model; see {page}"
    if refusal := next((each for each in chain if isinstance(each, errors.HfHubHTTPError)), None):
        status = refusal.response.status_code
        remedy = f"check your token, or {_LOG_IN}" if status in (401, 403) else "try again later"
        if status == 404:  # a mirror may not say which of the two it lacks
            remedy = f"check the name, and the revision {repository.revision or 'main'}"
        return f"the Hub answers {status} {refusal.server_message or refusal.response.reason_phrase}; {remedy}"
    if constants.HF_HUB_OFFLINE:
        return (
            f"HF_HUB_OFFLINE is set, and {uncached}; unset that variable, or download it first, with the same HF_HOME"
        )
    if has(errors.LocalEntryNotFoundError) or has(ConnectionError):
        return (
            f"{constants.ENDPOINT} cannot be reached ({first_line(chain[-1])}), and {uncached}; "
            "download it on a machine that is online, with the same HF_HOME"
        )
    return first_line(error)
