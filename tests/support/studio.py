"""The real studio, and Chromium on it."""

import os
import socket
import subprocess
import time
from contextlib import contextmanager

import psutil

from tests.support.programs import program
from tests.support.runs import command, environment, traced

_QUIET = [
    *("--disable-gpu", "--disable-quic", "--no-first-run", "--disable-background-networking", "--disable-sync"),
    *("--disable-component-update", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"),
]


@contextmanager
def running_studio(folder):
    """Yields its port, and the link that it prints."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    arguments = [*traced(), *command("studio", f"--port={port}")]
    with subprocess.Popen(arguments, cwd=folder, env=environment(), stdout=subprocess.PIPE, text=True) as server:
        try:
            link = server.stdout.readline().split()[-1]
            while not _listens(port):
                assert server.poll() is None
                time.sleep(0.1)
            yield port, link
        finally:
            for process in [*psutil.Process(server.pid).children(recursive=True), server]:
                process.kill()


def _listens(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


@contextmanager
def browser_page():
    from playwright.sync_api import expect, sync_playwright

    chromium = program(os.environ.get("CHROMIUM"), "chromium", "chromium-browser")
    expect.set_options(timeout=60_000)
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium, args=_QUIET)
        page = browser.new_page(viewport={"width": 1400, "height": 1000})
        page.set_default_timeout(60_000)
        yield page
        browser.close()
