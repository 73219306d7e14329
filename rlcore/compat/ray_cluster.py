"""Connecting to Ray: starting a private instance, joining a running cluster, and watching its autoscaler.

Ray has no public call for what an autoscaler is doing, and its two versions report differently. Neither tells which
types of node it could start; only asking for a device shows whether it has one.
"""

import json
import os
import secrets
import signal
import socket
import subprocess
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from logging import ERROR
from pathlib import Path
from typing import Any
from unittest.mock import patch
from urllib.parse import urlsplit

import psutil

from rlcore.compat.ray_start import did_not_start, node_settings, starting_node
from rlcore.core.errors import UserError, first_line

_FIRST_REPORT_SECONDS = 15  # version 1 reports every 5 seconds, and not at all after `ray start --no-monitor`


@contextmanager
def local_ray(cpus: int, gpus: int) -> Iterator[None]:
    """A private Ray instance that contacts nothing but loopback.

    Actors inherit its temporary `HOME`, and must put the real one back.
    """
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
        earlier_children, ray_processes = set(psutil.Process().children(recursive=True)), set[psutil.Process]()
        try:
            try:
                with starting_node(Path(home)):
                    _forget_token()
                    ray.init("local", num_cpus=cpus, num_gpus=gpus, include_dashboard=False, logging_level=ERROR)
            except Exception as error:  # Ray raises a bare Exception for some
                raise did_not_start(error) from None
            finally:
                signal.signal(signal.SIGTERM, on_sigterm)  # Ray replaces the handler with a bare exit
                ray_processes = set(psutil.Process().children(recursive=True)) - earlier_children
            with _ended_if_we_are_killed(ray_processes):
                yield
        finally:
            started = _with_descendants(ray_processes)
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


@contextmanager
def joined_ray(address: str) -> Iterator[None]:
    if address != "auto":
        _check_reachable(address)
    with patch.dict(os.environ, RAY_USAGE_STATS_ENABLED="0"):
        import ray

        on_sigterm = signal.getsignal(signal.SIGTERM)
        try:
            _forget_token()
            ray.init(address=address, logging_level=ERROR)
        except Exception as error:  # a wrong token, another Python or Ray version, no node on this machine
            raise UserError(f"ray.address={address}: cannot join the cluster: {first_line(error)}") from None
        signal.signal(signal.SIGTERM, on_sigterm)  # Ray replaces the handler with a bare exit
        try:
            yield
        finally:
            ray.shutdown()


def _check_reachable(address: str) -> None:
    """Ray itself would retry a wrong address for many minutes."""
    try:
        parts = urlsplit(f"//{address}")
        if "/" in address or not (parts.hostname and parts.port):
            raise ValueError
        socket.create_connection((parts.hostname, parts.port), timeout=10).close()
    except ValueError:
        raise UserError(f"ray.address={address} must be HOST:PORT or auto, seen from a node of the cluster") from None
    except OSError as error:
        raise UserError(f"ray.address={address}: no Ray head answers there ({error}); check that it runs") from None


def _forget_token() -> None:
    """Ray reads its token once per process, so a second run there would present the first one's.

    Call it right before `ray.init`: a thread that finds no token in the meantime aborts the process.
    """
    from ray._raylet import AuthenticationTokenLoader  # type: ignore[attr-defined]  # missing from its stub

    AuthenticationTokenLoader.instance().reset_cache()


def cluster_can_grow(*, waits_for_report: bool) -> bool:
    """An autoscaler or KubeRay has started its nodes, and gave each a type. `ray start` by hand gives none."""
    from ray.autoscaler.v2.utils import is_autoscaler_v2

    if any(node.ray_node_type_name for node in _status().cluster_resource_state.node_states):
        return True
    deadline = time.monotonic() + (_FIRST_REPORT_SECONDS if waits_for_report and not is_autoscaler_v2(True) else 0)
    while not (types := _report_of_version_1().get("node_type_mapping")) and time.monotonic() < deadline:
        time.sleep(0.2)
    return any(name != f"node_{node}" for node, name in (types or {}).items())  # what it calls a node without a type


def is_starting_nodes() -> bool:
    state, report = _status().autoscaling_state, _report_of_version_1()
    launches = any(report.get("pending_launches", {}).values())
    return bool(state.pending_instance_requests or state.pending_instances or launches or report.get("pending_nodes"))


def _status() -> Any:
    from ray.core.generated import autoscaler_pb2
    from ray.experimental.internal_kv import internal_kv_get_gcs_client

    reply = internal_kv_get_gcs_client().get_cluster_status(timeout_s=60)
    return autoscaler_pb2.GetClusterStatusReply.FromString(reply)  # type: ignore[attr-defined]  # generated


def _report_of_version_1() -> dict[str, Any]:
    from ray._private.ray_constants import DEBUG_AUTOSCALING_STATUS
    from ray.experimental.internal_kv import _internal_kv_get

    return json.loads(_internal_kv_get(DEBUG_AUTOSCALING_STATUS) or "{}").get("autoscaler_report") or {}
