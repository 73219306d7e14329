"""Hands a new Python process over to the fork server (tests/support/fork_server.py), if it would import PyTorch.

Python runs this file at start-up when its folder is on PYTHONPATH. The process then stays as a proxy: it passes signals
on, and ends in the way that the real process has ended.
"""

import os
import sys


def _imports_pytorch():
    program = sys.orig_argv[-len(sys.argv)]  # a module, a script, or the code after -c
    if sys.argv[0] == "-m":
        return program in ("rlcore", "rlcore.cluster.torchrun", "torch.distributed.run", "tests.support.pool")
    if sys.argv[0] == "-c":
        return "rlcore.cli" in program or "rlcore.commands" in program
    return program.endswith(("/ray/_private/workers/default_worker.py", "program.py"))


def _is_traced():
    """strace would see only the proxy."""
    with open("/proc/self/status") as status:  # noqa: PTH123 (pathlib is slow to import)
        return "TracerPid:\t0\n" not in status.read()


def _hand_over(address):
    import marshal
    import signal
    import socket

    descriptors = [int(name) for name in os.listdir("/proc/self/fd")]  # noqa: PTH208
    descriptors = [each for each in descriptors if os.access(f"/proc/self/fd/{each}", os.F_OK)]  # not listdir's own
    catchable = [number for number in range(1, 32) if number not in (signal.SIGKILL, signal.SIGSTOP, signal.SIGCHLD)]
    ignored = [number for number in catchable if signal.getsignal(number) == signal.SIG_IGN]
    blocked = signal.pthread_sigmask(signal.SIG_BLOCK, catchable)  # until there is a process to pass them to
    request = {
        "pid": os.getpid(),
        "argv": sys.argv,
        "orig_argv": sys.orig_argv,
        "path": sys.path,
        "safe_path": sys.flags.safe_path,
        "unbuffered": sys.stdout.write_through,
        "encoding": sys.stdout.encoding,
        "environment": dict(os.environ),
        "folder": os.getcwd(),  # noqa: PTH109
        "umask": os.umask(0),
        "descriptors": descriptors,
        "ignored": ignored,
        "blocked": list(map(int, blocked)),
    }
    server = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    server.connect(address)
    socket.send_fds(server, [marshal.dumps(request)], descriptors)
    pid = int(server.recv(32))
    for descriptor in descriptors:  # or a pipe would stay open after the real process has closed it
        os.close(descriptor)
    for number in catchable:
        signal.signal(number, lambda number, _: os.kill(pid, number))
    signal.pthread_sigmask(signal.SIG_SETMASK, [])
    status = int(server.recv(32))
    if status < 0:
        if -status != signal.SIGKILL:
            signal.signal(-status, signal.SIG_DFL)
        signal.raise_signal(-status)
    os._exit(status)


if "RLCORE_TEST_FORK_SERVER" in os.environ and _imports_pytorch() and not _is_traced():
    try:
        _hand_over(os.environ["RLCORE_TEST_FORK_SERVER"])
    except Exception as error:  # Python would go on, and run the program a second time
        os.write(2, f"the tests' fork server has failed: {error!r}\n".encode())
    finally:
        os._exit(70)
