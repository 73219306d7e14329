"""A training command in the background, and every process that it has started."""

import os
import subprocess
import sys
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import psutil

TORCHRUN = ("-m", "rlcore.cluster.torchrun")


class WatchedRun:
    """It has `folder` to itself as its working directory, by which its processes are known even as orphans."""

    def __init__(self, folder: Path, arguments: Sequence[str], torchrun: Sequence[str] = ()) -> None:
        self.folder, self.run_dir = folder.resolve(), folder / "run"
        launcher = [*TORCHRUN, *torchrun]
        self._command = [sys.executable, *launcher * bool(torchrun), "-m", "rlcore", "train", *arguments, "run.dir=run"]
        folder.mkdir()
        self.start()

    def start(self, *overrides: str) -> None:
        with (self.folder / "output").open("a") as output:
            environment = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
            self.process = subprocess.Popen(
                [*self._command, *overrides], cwd=self.folder, stdout=output, stderr=output, env=environment
            )

    @property
    def output(self) -> str:
        return (self.folder / "output").read_text()

    def processes(self) -> list[psutil.Process]:
        return [each for each in psutil.process_iter(["cwd"]) if each.info["cwd"] == str(self.folder)]

    def survivors(self) -> list[psutil.Process]:
        deadline = time.monotonic() + 30
        while (alive := self.processes()) and time.monotonic() < deadline:
            time.sleep(0.1)
        return alive

    def close(self) -> None:
        for process in self.processes():
            with suppress(psutil.NoSuchProcess):
                process.kill()
        self.process.wait()
