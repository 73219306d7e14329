"""The workflow `command`: a program for each episode, which reads the row as JSON and talks to the endpoint."""

import base64
import datetime
import json
import marshal
import math
import os
import re
import shlex
import shutil
import signal
import socket
import subprocess
import sys
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rlcore.core.errors import UserError
from rlcore.core.files import expanded
from rlcore.core.host_memory import host_memory
from rlcore.monitor.console import printable
from rlcore.rewards.results import Failure
from rlcore.workflows import supervisor
from rlcore.workflows.episode import Episode
from rlcore.workflows.state import EpisodeState

UNAVAILABLE = os.EX_TEMPFAIL  # the exit status, 75, by which a program says that the model is not to blame
_PROGRAM = "the program"
_REWARDS = ("reward", "turn_rewards")  # the fields of a last line that score an episode
_SHOWN_CHARACTERS = 2000  # of the end of its standard error
_PER_CORE, _BYTES_PER_PROGRAM = 16, 2**28  # an agent mostly waits, but a second of imports begins each
_SHELL_SYNTAX = re.compile(r"&&?|\|\|?|;|\d?[<>]>?(&\d)?")
_SCRIPT_SUFFIXES = (".py", ".js", ".mjs", ".ts", ".sh")
_URL_VARIABLES = ("OPENAI_BASE_URL", "OPENAI_API_BASE", "ANTHROPIC_BASE_URL", "ANTHROPIC_API_BASE", "ANTHROPIC_API_URL")
_CREDENTIAL = re.compile(r"(AZURE_OPENAI|OPENAI|ANTHROPIC|CLAUDE_CODE)_(\w+_)?(KEY|TOKEN|SECRET|HEADERS)")


@dataclass(frozen=True)
class Command:
    words: list[str]  # the first is the program's absolute path
    folder: Path

    @classmethod
    def of(cls, run: Any, cwd: Any = ".") -> "Command":
        """Raises UserError if this machine cannot run it."""
        words, folder = _words(run), expanded(str(cwd)).absolute()
        if not folder.is_dir():
            raise UserError(f"there is no folder {folder}")
        # `python` is the one that runs rlcore, also if its environment is not activated.
        name = sys.executable if words[0] in ("python", "python3") else words[0]
        if not (program := shutil.which(folder / expanded(name) if "/" in name else name, path=_search_path())):
            raise UserError(f"there is no program {words[0]!r}" + (f" in {folder}" if "/" in name else " on PATH"))
        command = cls([str(Path(program).absolute()), *words[1:]], folder)
        if command.script and not command.script.is_file():
            raise UserError(f"there is no file {command.script}")
        return command

    @property
    def script(self) -> Path | None:
        """The file that an interpreter is to run, as in `python -u agent.py`."""
        arguments = [word for word in self.words[1:] if word not in ("-u", "-B", "-I", "-P", "-s", "-S")]
        is_interpreter = re.fullmatch(r"python[\d.]*|node|bash|sh", Path(self.words[0]).name)
        if is_interpreter and arguments and arguments[0].endswith(_SCRIPT_SUFFIXES):
            return self.folder / arguments[0]
        return None


def programs_at_once() -> int:
    """For this machine, where `workflow.concurrency` is not set. They get half of its memory."""
    return max(1, min(_PER_CORE * len(os.sched_getaffinity(0)), host_memory() // 2 // _BYTES_PER_PROGRAM))


def command(episode: Episode, run: str | list[str], cwd: str = ".") -> dict[str, Any] | Failure | None:
    state = episode._state
    try:
        own = Command.of(run, cwd)
    except UserError as error:  # it was there at the start, so this is another machine, or it has been moved
        return Failure(f"on {socket.gethostname()}, {error}", _PROGRAM, "unavailable")
    row = json.dumps(_as_json(episode.row), allow_nan=False).encode() + b"\n"
    order = own.words, str(own.folder), _variables(episode), row
    try:
        report = _supervised(order, state)
    except OSError as error:  # this machine has run out of processes, memory or files
        report = f"{error}; lower workflow.concurrency"
    if report is None:
        return Failure("its supervisor was killed", _PROGRAM)
    if isinstance(report, str):
        return Failure(f"it could not start on {socket.gethostname()}: {report}", _PROGRAM, "unavailable")
    return _result(state, *report)


def _supervised(order: tuple[Any, ...], state: EpisodeState) -> Any:
    """The supervisor's report. It comes once everything that the program started has ended."""
    ours, theirs = socket.socketpair()

    def stop() -> None:
        with suppress(OSError):
            ours.shutdown(socket.SHUT_WR)

    with ours:
        with theirs:
            theirs.setblocking(True)  # whatever `socket.setdefaulttimeout` says
            process = subprocess.Popen(
                [sys.executable, "-S", "-P", supervisor.__file__],
                stdin=theirs.fileno(),
                stdout=subprocess.DEVNULL,
                start_new_session=True,  # a Ctrl-C is for rlcore, which then ends its episodes in order
            )
        ours.setblocking(True)
        state.at_end(stop)
        with process, ours.makefile("rb") as reports:
            try:
                ours.sendall(marshal.dumps(order))
                return marshal.loads(reports.read())
            except (EOFError, ConnectionError):
                return None


def _result(state: EpisodeState, status: int | None, output: bytes, errors: bytes) -> dict[str, Any] | Failure | None:
    said = printable(errors.decode(errors="replace").strip()[-_SHOWN_CHARACTERS:])
    said = f". Its standard error ends with:\n{said}" if said else ""
    if status is None:  # by the end of its episode, or by a scheduler's signal to every process
        return Failure(f"it was stopped{said}", _PROGRAM)
    if status == UNAVAILABLE:
        return Failure(f"it exited with status {status}{said}", _PROGRAM, "unavailable")
    if status and not state.blame_limit(said):  # an agent need not catch the error that a limit gives
        ending = f"exited with status {status}" if status > 0 else f"was killed ({signal.strsignal(-status)})"
        return Failure(f"it {ending}{said}", _PROGRAM)
    if not (state.tree.turns or state.limit_hit):
        return Failure(
            f"it never called the model at OPENAI_BASE_URL or ANTHROPIC_BASE_URL, or got no reply there{said}", _PROGRAM
        )
    return None if status else _reward(output.rstrip().rpartition(b"\n")[2], state)


def _reward(last_line: bytes, state: EpisodeState) -> dict[str, Any] | Failure | None:
    try:
        values = json.loads(last_line)
    except (ValueError, RecursionError):
        return None
    if not isinstance(values, dict) or not (rewards := {name: values[name] for name in _REWARDS if name in values}):
        return None
    if any(_has_written(turn.text, last_line, rewards) for turn in state.tree.turns):
        reason = (
            "the reward in its last line is the model's own text, so the model could score itself; print the model's "
            "reply only inside a JSON object"
        )
        return Failure(reason, _PROGRAM)
    if "reward" not in rewards:
        return rewards
    parts = {name: value for name, value in values.items() if isinstance(value, int | float)} | rewards
    parts["score"] = parts.pop("reward")
    return parts


def _has_written(text: str, line: bytes, rewards: dict[str, Any]) -> bool:
    """Many programs end by printing the model's reply or a call's arguments, as they are or as JSON of their own."""
    if "".join(line.decode(errors="replace").split()) in "".join(text.split()):
        return True
    for found in re.finditer(rf"""\b({"|".join(_REWARDS)})["']\s*:\s*""", text):
        with suppress(ValueError, RecursionError, KeyError):
            if json.JSONDecoder().raw_decode(text, found.end())[0] == rewards[found[1]]:
                return True
    return False


def _words(run: Any) -> list[str]:
    if isinstance(run, str):
        try:
            words, unquoted = shlex.split(run), shlex.split(re.sub(r"'[^']*'|\"[^\"]*\"|\\.", "x", run))
        except ValueError as error:
            raise UserError(f"it cannot be split into words: {error}") from None
        if any(map(_SHELL_SYNTAX.fullmatch, unquoted)) or re.match(r"\s*\w+=", run):
            raise UserError(f"it uses shell syntax, but rlcore runs it without a shell; write sh -c {shlex.quote(run)}")
    else:
        words = [str(word) for word in run] if isinstance(run, list) else []
    if not words:
        raise UserError("it must be a command line, or a list of its words")
    return words


def _search_path() -> str:
    folders, own = os.get_exec_path(), str(Path(sys.executable).parent)
    return os.pathsep.join(folders if own in folders else [own, *folders])


def _variables(episode: Episode) -> dict[str, str]:
    """No real key is passed on, so a client that ignores the address cannot spend money."""
    own = dict.fromkeys(_URL_VARIABLES, episode.base_url) | {"PATH": _search_path()}
    own |= dict.fromkeys(("OPENAI_API_KEY", "ANTHROPIC_API_KEY"), episode.api_key)
    inherited = {name: value for name, value in os.environ.items() if not _CREDENTIAL.fullmatch(name)}
    # The Agents SDK would send each episode's chat to OpenAI.
    return {"OPENAI_AGENTS_DISABLE_TRACING": "1"} | inherited | own


def _as_json(value: Any) -> Any:
    """A row may hold whatever Parquet, a database or a loader gives."""
    if hasattr(value, "tolist"):  # NumPy's arrays and numbers
        value = value.tolist()
    match value:
        case float() if not math.isfinite(value):
            return None
        case None | str() | int() | float():
            return value
        case Mapping():
            return {str(name): _as_json(item) for name, item in value.items()}
        case list() | tuple() | set() | frozenset():
            return [_as_json(item) for item in value]
        case bytes() | bytearray() | memoryview():
            return base64.b64encode(value).decode()
        case datetime.date() | datetime.time():
            return value.isoformat()
    return str(value)
