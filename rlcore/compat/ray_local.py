"""A private Ray instance that contacts nothing but loopback."""

import os
import secrets
import signal
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from logging import ERROR
from pathlib import Path
from unittest.mock import patch

import psutil

from rlcore.compat.ray_start import did_not_start, node_settings, starting_node
from rlcore.compat.ray_token import forget_token


@contextmanager
def local_ray(cpus: int, gpus: int) -> Iterator[None]:
    """Actors inherit the temporary `HOME`, and must put the real one back."""
    switches = node_settings() | {
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # despite its name, this keeps Ray on loopback on Linux too
    }
    with tempfile.TemporaryDirectory(prefix="rlcore-ray-") as home, patch.dict(os.environ, switches):
        import ray  # it reads the switches on import

        token = Path(home) / ".ray" / "auth_token"  # Ray would make one itself, and announce it
        token.parent.mkdir(mode=0o700)
        token.touch(mode=0o600)
        token.write_text(secrets.token_hex(32))
        on_sigterm = signal.getsignal(signal.SIGTERM)
        not_rays, rays = set(psutil.Process().children(recursive=True)), set[psutil.Process]()
        try:
            try:
                with starting_node(Path(home)):
                    forget_token()
                    ray.init("local", num_cpus=cpus, num_gpus=gpus, include_dashboard=False, logging_level=ERROR)
            except Exception as error:  # Ray raises a bare Exception for some
                raise did_not_start(error) from None
            finally:
                signal.signal(signal.SIGTERM, on_sigterm)  # Ray replaces the handler with a bare exit
                rays = set(psutil.Process().children(recursive=True)) - not_rays
            with _ended_if_we_are_killed(rays):
                yield
        finally:
            started = _with_descendants(rays)
            with patch.object(subprocess.Popen, "terminate", subprocess.Popen.kill):  # it would wait a second for each
                ray.shutdown()
            for process in started:  # a stopped rank would never notice that Ray is gone
                with suppress(psutil.NoSuchProcess):
                    process.kill()


def _with_descendants(processes: set[psutil.Process]) -> set[psutil.Process]:
    found = set(processes)
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            found.update(process.children(recursive=True))
    return found


@contextmanager
def _ended_if_we_are_killed(processes: set[psutil.Process]) -> Iterator[None]:
    """After a SIGKILL, Ray's agents would linger for a minute, trying to report it to a head that is gone."""
    command = ["sh", "-c", 'read -r _; kill -9 "$@" 2>/dev/null', "sh", *(str(process.pid) for process in processes)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, start_new_session=True) as watcher:
        try:
            yield
        finally:
            watcher.kill()
