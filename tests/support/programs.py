"""The programs that tests need beside Python. A missing one skips a test with its name, and fails it in CI."""

import os
import secrets
import shutil
import subprocess
from typing import NoReturn

import pytest


def missing(what: str) -> NoReturn:
    """CI installs all that the tests need, so a skip there would hide a test that never runs."""
    (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(f"needs {what}")


def program(*names) -> str:
    """The path of the first of these that is installed. Each is a name on the PATH, or a path."""
    for name in filter(None, names):
        if found := shutil.which(name):
            return found
    missing(f"the program {next(filter(None, names))}")


def new_network_namespace() -> str:
    """Its name. The caller deletes it. A container may lack the right to make one, also in CI."""
    name = f"rlcore-{secrets.token_hex(4)}"
    if subprocess.run([program("ip"), "netns", "add", name]).returncode:
        pytest.skip("needs the right to make network namespaces")
    return name
