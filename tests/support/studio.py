"""The real studio, and Chromium on it."""

import os
import socket
import subprocess
import time
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import parse_qs, urlencode, urlsplit

import psutil
import pytest

from tests.support.programs import program
from tests.support.runs import command, environment, traced

_QUIET = [
    *("--disable-gpu", "--disable-quic", "--no-first-run", "--disable-background-networking", "--disable-sync"),
    *("--disable-component-update", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"),
]


@dataclass(frozen=True)
class Studio:
    folder: Path  # where it was started
    port: int
    link: str  # as it was printed

    @property
    def runs(self):
        return self.folder / "runs"

    def url(self, page="", **choices):
        """`url("runs", run=["ppo", "agent"], tab="Samples")` is that view, with the token."""
        query = parse_qs(urlsplit(self.link).query) | choices
        return f"http://127.0.0.1:{self.port}/{page}?{urlencode(query, doseq=True)}"


@contextmanager
def running_studio(folder, rlcore=None):
    """Yields its port, and the link that it prints. `rlcore` is the command of another installation."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    arguments = [*traced(), *(rlcore or command()), "studio", f"--port={port}"]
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
def chromium():
    from playwright.sync_api import expect, sync_playwright

    path = program(os.environ.get("CHROMIUM"), "chromium", "chromium-browser")
    expect.set_options(timeout=60_000)
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=path, args=_QUIET)
        yield browser
        browser.close()


def choose(page, label, option):
    """The list closes whenever the page moves, as it may while the last change is still drawn."""
    from playwright.sync_api import TimeoutError as TimedOut

    box = page.get_by_role("combobox", name=label)
    for _ in range(10):
        box.scroll_into_view_if_needed()
        box.click()
        box.fill(option)
        with suppress(TimedOut):
            return page.get_by_role("option").filter(has_text=option).first.click(timeout=3000)
    pytest.fail(f"{label} does not offer {option}")


def field(page, key):
    """Of the recipe builder."""
    return page.get_by_role("textbox", name=key, exact=True)


def pick(page, key, option):
    """From the menu beside one of the builder's fields."""
    page.get_by_role("button", name=f"Choose {key}").click()
    page.get_by_role("menuitem", name=option, exact=True).click()


def once_drawn(page, expected):
    """Until the page is whole, a field that has moved is on it twice."""
    from playwright.sync_api import expect

    expect(expected.first).to_be_visible()
    expect(page.get_by_test_id("stApp")).to_have_attribute("data-test-script-state", "notRunning")
    expect(expected).to_have_count(1)
