"""A process that has imported PyTorch, Megatron and transformers, and forks the processes that tests would start.

A command that is started with `variables()` in its environment is forked from it, and so are the torchrun ranks, Ray
actors and trials that the command starts: see fork_client/sitecustomize.py. Each gets the arguments, environment,
working folder, open files, signal settings and namespaces of the process that it stands in for.

A fork differs from a real start in four ways. Its parent is the server. The preloaded modules have read the server's
environment, and print nothing again. All forks hash strings alike. And the interpreter is not torn down at the end.

multiprocessing's fork server cannot do this job, because torchrun and Ray start their processes from a command line.
"""

import atexit
import ctypes
import fcntl
import functools
import gc
import importlib
import io
import marshal
import os
import runpy
import select
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import types
from contextlib import suppress
from pathlib import Path

_ROOT = Path(__file__).parents[2]
# Not Ray: on import it reads the variables that keep it on loopback.
_PRELOADED = [
    "rlcore.run.train",
    "rlcore.trainer.roles",
    "rlcore.engines.builtin.engine",
    "rlcore.layers.softmax_attention.training",
    "rlcore.layers.gated_mlp.training",
    "torch.distributed.run",
    "transformers.models.llama.modeling_llama",
    "transformers.models.auto.tokenization_auto",
]

is_wanted = False  # by the current test; conftest.py sets it


@functools.cache
def variables():
    """Starts the server, which lives as long as this process. Clients wait in its queue while it imports."""
    folder = tempfile.TemporaryDirectory(prefix="rlcore-forks-", dir="/tmp")  # a socket's path must be short
    address, path = f"{folder.name}/socket", [str(_ROOT), *filter(None, [os.environ.get("PYTHONPATH")])]
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as listener:
        listener.bind(address)
        listener.listen(64)
        server = subprocess.Popen(
            [sys.executable, "-P", "-m", __name__, str(listener.fileno())],
            env=os.environ | {"PYTHONPATH": ":".join(path), "CUDA_VISIBLE_DEVICES": "", "HF_HUB_OFFLINE": "1"},
            stdin=subprocess.PIPE,
            pass_fds=[listener.fileno()],
            start_new_session=True,
        )
    atexit.register(folder.cleanup)
    atexit.register(server.communicate)
    client = str(Path(__file__).with_name("fork_client"))
    return {"RLCORE_TEST_FORK_SERVER": address, "PYTHONPATH": ":".join([client, *path])}


def _serve(listener):
    gc.disable()
    for module in _PRELOADED:
        importlib.import_module(module)
    gc.freeze()  # a collection in a fork would copy every page
    gc.enable()
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    while sys.stdin not in select.select([listener, sys.stdin], [], [])[0]:  # it closes when the tests end
        with listener.accept()[0] as client:
            if not os.fork():
                listener.close()
                _supervise(client)
    os._exit(0)


def _supervise(client):
    """Forks the real process, tells the client its id and then its status, and kills it if the client is killed."""
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    message, descriptors, _, _ = socket.recv_fds(client, 2**20, 250)
    request = marshal.loads(message)
    signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())  # until the fork has the client's settings
    if not (pid := os.fork()):
        client.close()
        _take_over(request, descriptors)
        _exit(_run(request))
    for descriptor in descriptors:
        os.close(descriptor)

    def kill_when_abandoned():
        select.select([client, sys.stdin], [], [])
        with suppress(ProcessLookupError):
            os.kill(pid, signal.SIGKILL)

    threading.Thread(target=kill_when_abandoned, daemon=True).start()
    with suppress(OSError):
        client.send(b"%d" % pid)
    status = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    with suppress(OSError):
        client.send(b"%d" % status)
    os._exit(0)


def _take_over(request, descriptors):
    os.setsid()
    for kind in ("net", "mnt"):  # the tests across two hosts make their own
        theirs = Path(f"/proc/{request['pid']}/ns/{kind}")
        if theirs.readlink() != Path(f"/proc/self/ns/{kind}").readlink():
            with theirs.open() as namespace:
                assert ctypes.CDLL(None).setns(namespace.fileno(), 0) == 0
    os.chdir(request["folder"])
    os.umask(request["umask"])
    os.environ.clear()
    os.environ.update(request["environment"])
    tempfile.tempdir = None
    sys.modules["numpy"].random.seed()

    # Each is first moved out of the way, because its number here may be one that another is to get.
    moved = [fcntl.fcntl(each, fcntl.F_DUPFD, max(request["descriptors"]) + 1) for each in descriptors]
    for descriptor in descriptors:
        os.close(descriptor)
    for descriptor, number in zip(moved, request["descriptors"], strict=True):
        os.dup2(descriptor, number)
        os.close(descriptor)
    sys.stdin = os.fdopen(0, closefd=False)
    sys.stdout = _stream(1, request, errors="strict", line_buffering=os.isatty(1))
    sys.stderr = _stream(2, request, errors="backslashreplace", line_buffering=True)

    for number in request["ignored"]:
        signal.signal(number, signal.SIG_IGN)
    if signal.SIGINT not in request["ignored"]:
        signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.pthread_sigmask(signal.SIG_SETMASK, request["blocked"])


def _stream(descriptor, request, **options):
    file = os.fdopen(descriptor, "wb", buffering=0 if request["unbuffered"] else -1, closefd=False)
    return io.TextIOWrapper(file, request["encoding"], write_through=request["unbuffered"], **options)


def _run(request):
    """Does what the interpreter does with its command line. Returns the exit status."""
    sys.argv, sys.orig_argv, sys.path = request["argv"], request["orig_argv"], request["path"]
    kind, program = sys.argv[0], sys.orig_argv[-len(sys.argv)]
    if not request["safe_path"]:
        sys.path.insert(0, {"-m": request["folder"], "-c": ""}.get(kind, str(Path(kind).resolve().parent)))
    main = sys.modules["__main__"] = types.ModuleType("__main__")
    try:
        if kind == "-m":
            runpy._run_module_as_main(program)
        elif kind == "-c":
            exec(program, vars(main))
        else:
            main.__file__ = str(Path(program).absolute())
            exec(compile(Path(program).read_bytes(), main.__file__, "exec"), vars(main))
    except SystemExit as end:
        if isinstance(end.code, int | None):
            return end.code or 0
        print(end.code, file=sys.stderr)
        return 1
    except BaseException as error:
        sys.excepthook(*sys.exc_info())
        return -signal.SIGINT if isinstance(error, KeyboardInterrupt) else 1
    return 0


def _exit(status):
    """The interpreter's own exit, but for freeing every object, which takes a fork over two CPU seconds."""
    threading._shutdown()
    atexit._run_exitfuncs()
    for stream in (sys.stdout, sys.stderr):
        with suppress(OSError, ValueError):
            stream.flush()
    if status == -signal.SIGINT:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
        signal.raise_signal(signal.SIGINT)
    os._exit(status)


if __name__ == "__main__":
    _serve(socket.socket(fileno=int(sys.argv[1])))
