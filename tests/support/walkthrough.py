"""Following a page of the manual as a reader does: saving its files, and typing its commands in order."""

import os
import re
import shlex
import subprocess
import sys
from difflib import get_close_matches
from pathlib import Path

from tests.support.runs import environment

ROOT = Path(__file__).parents[2]
_BLOCK = re.compile(r"^```(\w*)\n(.*?)^```", re.S | re.M)
_UNCHECKED = re.compile(r"^(\.\.\.)?$|[⟦⟧]")  # a gap, or tokens that another CPU may draw differently
_PROGRAMS = {
    "rlcore": f'exec {shlex.quote(sys.executable)} -m rlcore "$@"',
    "python": f'exec {shlex.quote(sys.executable)} "$@"',
    # A Slurm of one node, which runs the job at once.
    "sbatch": """
        while [ "${1#--}" != "$1" ]; do shift; done
        export SLURM_JOB_ID=7 SLURM_JOB_NODELIST=localhost SLURM_JOB_NUM_NODES=1 SLURM_NODEID=0
        SLURM_JOB_END_TIME=$(($(date +%s) + 14400)) exec "$@"
    """,
    "scontrol": 'echo "$3"',
    "srun": 'while [ "${1#--}" != "$1" ]; do shift; done; exec "$@"',
}


class Reader:
    """Works in `folder`, which starts empty. `outputs` has what each command has printed."""

    def __init__(self, root, variables=None):
        self.folder, self.outputs, self._root = root / "work", {}, root
        for folder in (self.folder, root / "bin"):
            folder.mkdir()
        for name, text in _PROGRAMS.items():
            (root / "bin" / name).write_text(f"#!/bin/sh\n{text}\n")
            (root / "bin" / name).chmod(0o755)
        own = {"PATH": f"{root / 'bin'}:{os.environ['PATH']}", "RLCORE": str(ROOT)}
        self._variables = environment() | own | (variables or {})

    def follow(self, page, appended):
        """`appended` has words to add to the commands that start in a certain way.

        Returns the lines of output that the page shows, but to which the command has printed nothing similar.
        """
        missing, output = [], ""
        for language, text in _BLOCK.findall((ROOT / "docs" / page).read_text()):
            if name := re.match(r"# (\w+\.(?:py|yaml))\n", text):
                (self.folder / name[1]).write_text(text)
            elif not language:
                for command in text.splitlines():
                    more = [words for start, words in appended.items() if command.startswith(start)]
                    output = self.outputs[command] = self._run(" ".join([command, *more]))
            elif language == "text":
                printed = [_form(line) for line in output.splitlines()]
                shown = [line for line in text.splitlines() if not _UNCHECKED.search(line)]
                missing += [line for line in shown if not get_close_matches(_form(line), printed, cutoff=0.8)]
        return missing

    def output_of(self, start):
        (output,) = (output for command, output in self.outputs.items() if command.startswith(start))
        return output

    def _run(self, command):
        streams = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        result = subprocess.run(["bash", "-c", command], cwd=self.folder, env=self._variables, text=True, **streams)
        output = result.stdout.replace(f"{self.folder}/", "")
        with (self._root / "transcript.txt").open("a") as file:  # from which the pages' output is copied
            file.write(f"$ {command}\n{output}\n")
        assert result.returncode == 0, f"{command}\n{output}"
        return output


def _form(line):
    """A line without what changes from one machine to the next."""
    return " ".join(re.sub(r"-[0-9a-f]{6}\b|\d[\d.,:]*", "0", line).split())
