"""Starting a node of Ray so that it stays private, and comes up on any machine.

`python -m rlcore.compat.ray_start HOME ARGUMENTS` is `ray start ARGUMENTS` in that way, for launch/ray.sh.
"""

import fcntl
import os
import signal
import site
import socket
import sys
import tempfile
import time
import weakref
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any
from unittest.mock import patch

from rlcore.core.errors import UserError, first_line
from rlcore.core.locks import flock_if_supported

_START_SECONDS = 300  # for each of Ray's processes
# The path of a Unix socket has at most 107 bytes, and Ray puts its sockets this far below the temporary folder.
_LONGEST_FOLDER = 107 - len("/ray/session_2000-01-01_00-00-00_000000_4194304/sockets/plasma_store")
_AGENT_PORTS = ("metrics_agent_port", "metrics_export_port", "dashboard_agent_listen_port")


def temporary_folder() -> Path:
    """The first that suits Ray's sockets, and the file by which PyTorch's ranks meet, which needs `flock`."""
    for folder in filter(None, [os.environ.get("RAY_TMPDIR"), tempfile.gettempdir(), "/tmp", "/var/tmp", "/dev/shm"]):
        path = Path(folder).absolute()
        if len(os.fsencode(path)) <= _LONGEST_FOLDER:
            with suppress(OSError):  # such as another user's /tmp/ray
                (path / "ray").mkdir(parents=True, exist_ok=True)
                with tempfile.TemporaryFile(dir=path / "ray") as file:
                    if flock_if_supported(file, fcntl.LOCK_EX):
                        return path
    raise UserError(
        f"Ray needs a folder that can be written and locked, with a path of at most {_LONGEST_FOLDER} characters; "
        "set RAY_TMPDIR to one on a local disk"
    )


def node_settings() -> dict[str, str]:
    """For the environment, before Ray is imported."""
    timeouts = {
        "RAY_gcs_server_port_wait_time_s": _START_SECONDS,
        "RAY_DASHBOARD_STARTUP_TIMEOUT_S": _START_SECONDS,
        "RAY_agent_register_timeout_ms": _START_SECONDS * 1000,
        "RAY_worker_register_timeout_seconds": _START_SECONDS,
    }
    return {name: os.environ.get(name, str(value)) for name, value in timeouts.items()} | {
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:0",  # a head from `ray start` reports even "disabled"
        "RAY_TMPDIR": str(temporary_folder()),
    }


@contextmanager
def starting_node(home: Path) -> Iterator[None]:
    """Around the call that starts it. Its processes inherit `home`, a temporary folder, as their `HOME`."""
    # Even with usage statistics off, a head asks cloud metadata addresses where it runs, unless it finds this file.
    (home / "ray_bootstrap_config.yaml").write_text("{}")
    # Python would look in the new home for the packages of `pip install --user`.
    moved = patch.dict(os.environ, HOME=str(home), PYTHONUSERBASE=site.getuserbase())
    with moved, _blocking_sigterm_for_children(), _waiting_for_slow_processes():
        yield


def did_not_start(error: Exception) -> UserError:
    logs = Path(os.environ["RAY_TMPDIR"], "ray/session_latest/logs")
    return UserError(
        f"Ray did not start: {first_line(error)}\nIts logs are in {logs}. "
        "To train without Ray, use launch/torchrun.sh, or launcher=torchrun for a single rank."
    )


@contextmanager
def _blocking_sigterm_for_children() -> Iterator[None]:
    """A scheduler sends SIGTERM to every process, but the run still needs Ray to save. Children inherit the mask."""
    before = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


@contextmanager
def _waiting_for_slow_processes() -> Iterator[None]:
    """Two of Ray's limits have no setting, and a busy machine or a slow shared disk misses both.

    The raylet aborts if its Python agents have not told it their ports after 15 seconds, so it gets the ports in
    advance. And Ray gives the raylet 30 seconds to register, so here it waits for as long as the raylet lives.
    """
    from ray._private import services, utils

    start_raylet, start_process, get_node = services.start_raylet, services.start_ray_process, services.get_node
    raylets = []

    def start_with_ports(*arguments: Any, **options: Any) -> Any:
        if utils.get_dashboard_dependency_error():  # without ray[default], the dashboard's agent listens on none
            options |= dict.fromkeys(_AGENT_PORTS, -1)
        unset = [name for name in (*_AGENT_PORTS, "runtime_env_agent_port") if not options.get(name)]
        reservations = ExitStack()
        options |= {name: reservations.enter_context(reserved_port()) for name in unset}
        flag = f"--dashboard_agent_listen_port={options['dashboard_agent_listen_port']}"  # Ray passes on all but this

        def start_with_flag(command: list[str], *more: Any, **named: Any) -> Any:
            return start_process([*command, flag], *more, **named)

        with patch.object(services, "start_ray_process", start_with_flag):
            raylets.append(start_raylet(*arguments, **options))
        weakref.finalize(raylets[-1].process, reservations.close)
        return raylets[-1]

    def get_node_once_registered(*arguments: Any) -> Any:
        deadline = time.monotonic() + _START_SECONDS
        while raylets and time.monotonic() < deadline:
            if (status := raylets[-1].process.poll()) is not None:
                raise ChildProcessError(f"its raylet has exited with status {status}")
            with suppress(RuntimeError):
                return get_node(*arguments)
            time.sleep(0.1)
        return get_node(*arguments)

    with patch.multiple(services, start_raylet=start_with_ports, get_node=get_node_once_registered):
        yield


@contextmanager
def reserved_port() -> Iterator[int]:
    """A port that the kernel gives to nobody else, and on which a server that asks for it by number can listen.

    Ray's agents take seconds to start, and by then a port that was merely free may have gone to a rank.
    """
    with socket.socket() as holder:  # it never listens
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind(("", 0))
        yield holder.getsockname()[1]


def main(home: str, *arguments: str) -> None:
    try:
        os.environ.update(node_settings())
        with starting_node(Path(home)):
            from ray.scripts.scripts import start

            start.main(arguments, prog_name="ray start")
    except Exception as error:
        sys.exit(f"error: {error if isinstance(error, UserError) else did_not_start(error)}")


if __name__ == "__main__":
    main(*sys.argv[1:])
