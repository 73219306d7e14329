"""A real PostgreSQL server of a test's own, on loopback, which asks for a password."""

import itertools
import os
import shutil
import subprocess
import tempfile
from contextlib import contextmanager
from pathlib import Path
from urllib.parse import quote

from rlcore.compat.ray_start import reserved_port
from tests.support.programs import program

PASSWORD = "s3cr@t/hunter2"


class Postgres:
    def __init__(self, programs, folder, port):
        self._programs, self._folder, self._numbers = programs, folder, itertools.count()
        self._user = "postgres" if os.geteuid() == 0 else None  # it refuses to run as root
        self.port = port
        (folder / "password").write_text(PASSWORD)
        if self._user:
            shutil.chown(folder, self._user)
        self._run("initdb", "-D", "data", "-U", "rl", "-A", "scram-sha-256", "--pwfile=password", "-E", "UTF8", "-N")

    def start(self):
        options = f"-p {self.port} -c listen_addresses=127.0.0.1 -c unix_socket_directories=''"
        self._run("pg_ctl", "-D", "data", "-l", "log", "-o", options, "-w", "start")

    def crash(self):
        self._run("pg_ctl", "-D", "data", "-m", "immediate", "-w", "stop")

    def new_database(self):
        name = f"test{next(self._numbers)}"
        self._run("createdb", "-h", "127.0.0.1", "-p", str(self.port), "-U", "rl", name)
        return f"postgresql://rl:{quote(PASSWORD, safe='')}@127.0.0.1:{self.port}/{name}"

    def _run(self, program, *arguments):
        words, environment = [self._programs / program, *arguments], {"PGPASSWORD": PASSWORD, "LC_ALL": "C"}
        result = subprocess.run(words, cwd=self._folder, user=self._user, env=environment, capture_output=True)
        log = self._folder / "log"
        assert result.returncode == 0, result.stderr.decode() + (log.read_text() if log.exists() else "")


@contextmanager
def running_postgres():
    found = program("initdb", max(Path("/usr/lib/postgresql").glob("*/bin/initdb"), default=None))
    with tempfile.TemporaryDirectory(prefix="rlcore-postgres-") as folder, reserved_port() as port:
        server = Postgres(Path(found).resolve().parent, Path(folder), port)
        server.start()
        try:
            yield server
        finally:
            if Path(folder, "data/postmaster.pid").exists():
                server.crash()
