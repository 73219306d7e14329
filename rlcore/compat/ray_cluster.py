"""Joining a running Ray cluster. Ray itself retries a wrong address for many minutes."""

import os
import signal
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from logging import ERROR
from unittest.mock import patch
from urllib.parse import urlsplit

from rlcore.compat.ray_token import forget_token
from rlcore.core.errors import UserError, first_line


@contextmanager
def joined_ray(address: str) -> Iterator[None]:
    if address != "auto":
        _check_reachable(address)
    with patch.dict(os.environ, RAY_USAGE_STATS_ENABLED="0"):
        import ray

        on_sigterm = signal.getsignal(signal.SIGTERM)
        try:
            forget_token()
            ray.init(address=address, logging_level=ERROR)
        except Exception as error:  # a wrong token, another Python or Ray version, no node on this machine
            raise UserError(f"ray.address={address}: cannot join the cluster: {first_line(error)}") from None
        signal.signal(signal.SIGTERM, on_sigterm)  # Ray replaces the handler with a bare exit
        try:
            yield
        finally:
            ray.shutdown()


def _check_reachable(address: str) -> None:
    try:
        parts = urlsplit(f"//{address}")
        if "/" in address or not (parts.hostname and parts.port):
            raise ValueError
        socket.create_connection((parts.hostname, parts.port), timeout=10).close()
    except ValueError:
        raise UserError(f"ray.address={address} must be HOST:PORT or auto, seen from a node of the cluster") from None
    except OSError as error:
        raise UserError(f"ray.address={address}: no Ray head answers there ({error}); check that it runs") from None
