"""A store and a run's folder on a file system whose `flock` is missing, or works only within a machine."""

import errno
import multiprocessing
import os
import signal
from pathlib import Path
from tempfile import TemporaryDirectory

import pytest

from rlcore.buffer.jsonl_log import JsonlLog
from rlcore.buffer.records import FORMAT_VERSION
from rlcore.core.errors import UserError
from rlcore.core.locks import lease_file, lease_on
from rlcore.run.folder import RunFolder, claim
from rlcore.run.holder import LOCK_FILE

FORK = multiprocessing.get_context("fork")


def refuse_flock(monkeypatch, number):
    def flock(file, operation):
        if number:
            raise OSError(number, os.strerror(number))

    monkeypatch.setattr("fcntl.flock", flock)


def created(path):
    (log := JsonlLog(path)).create({"format": FORMAT_VERSION})
    return log


def record():
    return b'{"text":"%s"}' % (b"x" * 30_000)


def write(path, name):
    log = created(path)
    for step in range(12):
        log.append(dict.fromkeys([f"{name}{step}", f"shared{step}"], record))


# With 0, flock succeeds and excludes nobody, as on several machines under Lustre's localflock.
@pytest.mark.parametrize("number", [errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP, 0])
def test_several_writers_lose_and_double_nothing(tmp_path, monkeypatch, number):
    refuse_flock(monkeypatch, number)
    writers = [FORK.Process(target=write, args=(tmp_path / "groups.jsonl", name)) for name in "abc"]
    for writer in writers:
        writer.start()
    reader, seen = created(tmp_path / "groups.jsonl"), []
    while any(writer.is_alive() for writer in writers) or len(seen) < reader.count():
        seen += [record["group"] for record in reader.read(len(seen), 5)]
        writers[0].join(0.02)
    assert [writer.exitcode for writer in writers] == [0, 0, 0]
    assert sorted(seen) == sorted(f"{name}{step}" for name in [*"abc", "shared"] for step in range(12))
    assert (tmp_path / "groups.jsonl").read_text().count("\n") == 1 + len(seen)
    assert [file.name for file in tmp_path.iterdir()] == ["groups.jsonl"]


def die_in_mid_write(path):
    with lease_on(path), path.open("a") as file:
        print('{"group": "to', end="", file=file, flush=True)
        signal.raise_signal(signal.SIGKILL)


def test_a_killed_writer_holds_up_nobody(tmp_path, monkeypatch):
    refuse_flock(monkeypatch, errno.ENOLCK)
    log = created(path := tmp_path / "groups.jsonl")
    (writer := FORK.Process(target=die_in_mid_write, args=[path])).start()
    writer.join()
    assert lease_file(path).exists()
    assert log.append({"whole": record}) == 1 and [each["group"] for each in JsonlLog(path).read(0, 9)] == ["whole"]


def test_a_writer_that_died_before_it_signed_its_lease_holds_up_nobody(tmp_path):
    log = created(path := tmp_path / "groups.jsonl")
    lease_file(path).touch()
    with pytest.raises(TimeoutError), lease_on(path, timeout=0.5):  # its holder may be about to sign it
        pass
    assert lease_file(path).read_bytes() == b""
    os.utime(lease_file(path), (0, 0))
    assert log.append({"whole": record}) == 1 and not lease_file(path).exists()


@pytest.mark.parametrize("number", [errno.ENOSYS, 0])
def test_a_run_folder_has_one_owner(tmp_path, monkeypatch, number):
    refuse_flock(monkeypatch, number)
    monkeypatch.setattr("rlcore.core.locks.LEASE_SECONDS", 1.5)
    with claim(tmp_path):
        (tmp_path / "metrics.jsonl").touch()
        with pytest.raises(UserError, match=f"already in use by process {os.getpid()}"), claim(tmp_path):
            pass
        if not number:  # such a lock misleads only other machines
            monkeypatch.setattr("socket.gethostname", lambda: "another")
        assert RunFolder(tmp_path).state == "running"
    assert RunFolder(tmp_path).state == "stopped"


def die_in_mid_run(path):
    with claim(path):
        signal.raise_signal(signal.SIGKILL)


@pytest.mark.parametrize("is_elsewhere", [False, True])
def test_a_killed_runs_folder_is_taken_over(tmp_path, monkeypatch, capsys, is_elsewhere):
    monkeypatch.setattr("rlcore.core.locks.LEASE_SECONDS", 1.5)
    with monkeypatch.context() as there:
        if is_elsewhere:
            there.setattr("socket.gethostname", lambda: "node7")
        (run := FORK.Process(target=die_in_mid_run, args=[tmp_path])).start()
    run.join()
    assert RunFolder(tmp_path).state == ("running" if is_elsewhere else "stopped")
    with claim(tmp_path) as folder:
        assert folder.holder.pid == os.getpid()
    assert (f"to see whether process {run.pid} on node7" in capsys.readouterr().out) == is_elsewhere


def resume_without_permission(path):
    (path / LOCK_FILE).chmod(0o666)
    path.chmod(0o555)
    if not os.getuid():  # root can write anywhere
        os.setuid(65534)
    with pytest.raises(UserError, match="cannot be written; check its permissions"), claim(path):
        pass


@pytest.mark.parametrize("has_lease", [True, False])
def test_a_folder_that_cannot_be_written_is_refused_as_such(has_lease):
    with TemporaryDirectory(dir="/tmp") as name:  # another user could not reach pytest's folders
        (run := FORK.Process(target=die_in_mid_run, args=[path := Path(name)])).start()
        run.join()
        if not has_lease:
            lease_file(path / LOCK_FILE).unlink()
        (resumed := FORK.Process(target=resume_without_permission, args=[path])).start()
        resumed.join()
        assert resumed.exitcode == 0


def hold(path, is_held, may_leave):
    with claim(path):
        is_held.set()
        may_leave.poll(60)


@pytest.fixture
def run_elsewhere(tmp_path, monkeypatch):
    """A process that holds the folder from another machine, and the function that lets it end."""
    refuse_flock(monkeypatch, 0)
    monkeypatch.setattr("rlcore.core.locks.LEASE_SECONDS", 3)
    monkeypatch.setattr("rlcore.run.holder.HEARTBEAT_SECONDS", 0.1)
    is_held, (may_leave, sender) = FORK.Event(), FORK.Pipe()
    with monkeypatch.context() as there:
        there.setattr("socket.gethostname", lambda: "node7")
        (run := FORK.Process(target=hold, args=(tmp_path, is_held, may_leave))).start()
    is_held.wait()
    yield run, lambda: sender.send(None)
    run.kill()
    run.join()


def test_a_suspended_run_that_has_lost_its_folder_ends_without_touching_it(tmp_path, run_elsewhere):
    run, _ = run_elsewhere
    os.kill(run.pid, signal.SIGSTOP)
    with claim(tmp_path) as folder, folder.probe() as half_written:
        os.kill(run.pid, signal.SIGCONT)
        run.join(30)
        assert (run.exitcode, folder.holder.pid) == (1, os.getpid()) and half_written.exists()


def test_a_folder_that_is_freed_during_the_wait_gets_a_new_lock_file(tmp_path, run_elsewhere, monkeypatch):
    monkeypatch.setattr("rlcore.run.holder.say", lambda _: run_elsewhere[1]())
    with claim(tmp_path) as folder:
        assert folder.holder.pid == os.getpid()
