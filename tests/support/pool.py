"""Ranks that outlive a test, because starting them and joining their groups costs more than many tests do."""

import faulthandler
import os
import pickle
import signal
import subprocess
import sys
import time
import traceback
from contextlib import suppress
from multiprocessing.connection import Connection, Pipe, wait

import torch

from rlcore.cluster import network
from rlcore.cluster.launch import dismiss_followers
from rlcore.cluster.network import LOOPBACK, join_world, use_network_of
from rlcore.compat.process_settings import prepare_cuda
from tests.support import fork_server

BUILT = []  # the workers of the function that this rank is running


class RankPool:
    """The processes look as if torchrun had started them."""

    def __init__(self, size, device_type, folder):
        variables = os.environ | {"PYTHONPATH": ":".join(sys.path)}
        if device_type == "cpu":
            variables |= fork_server.variables() | {"CUDA_VISIBLE_DEVICES": ""}
        self._pipes, self._processes = [], []
        for rank in range(size):
            ours, theirs = Pipe()
            with theirs:
                words = [sys.executable, "-m", __name__, *map(str, [theirs.fileno(), rank, size, device_type, folder])]
                process = subprocess.Popen(words, env=variables, stdin=subprocess.DEVNULL, pass_fds=[theirs.fileno()])
            self._pipes.append(ours)
            self._processes.append(process)
        self._pids = [pipe.recv() for pipe in self._pipes]  # those of the ranks, not of the fork server's proxies
        self.is_open = True

    def run(self, function, *args, **kwargs):
        """Call a module-level function on every rank. After a failure the ranks are out of step, so they end."""
        try:
            self._signal(signal.SIGCONT)
            for pipe in self._pipes:
                pipe.send((function, args, kwargs))
            results = {}
            while len(results) < len(self._pipes):
                for pipe in wait([pipe for pipe in self._pipes if pipe not in results]):
                    results[pipe], failure = pipe.recv()
                    assert failure is None, f"rank {self._pipes.index(pipe)} failed:\n{failure}"
            self._signal(signal.SIGSTOP)  # gloo's threads poll even when idle, which slows every other test
            return [results[pipe] for pipe in self._pipes]
        except Exception:
            self.close()
            raise
        except BaseException:  # a timeout, for which only the ranks' stacks can give a reason
            self._signal(signal.SIGABRT)
            time.sleep(1)
            self.close()
            raise

    def _signal(self, number):
        for pid in self._pids:
            with suppress(ProcessLookupError):
                os.kill(pid, number)

    def close(self):
        if self.is_open:
            self.is_open = False
            self._signal(signal.SIGKILL)
            for process in self._processes:
                process.wait()


def own_device():
    return torch.device("cuda", torch.cuda.current_device()) if torch.cuda.is_available() else torch.device("cpu")


def _gpu_of(rank, size):
    """Where GPUs are too few, ranks share them. That is slow, but every layout then runs on real CUDA and NCCL."""
    prepare_cuda()
    if size > torch.cuda.device_count():
        # NCCL refuses two ranks on one GPU of one host. Between hosts it uses sockets, here on loopback.
        os.environ.update(
            NCCL_HOSTID=f"rank{rank}", NCCL_NET="Socket", LOCAL_RANK=str(rank % torch.cuda.device_count())
        )
        network.require_a_gpu_for_each = lambda _: None
    return torch.device("cuda", int(os.environ["LOCAL_RANK"]))


def _serve(pipe, rank, size, device_type, folder):
    faulthandler.enable()
    pipe.send(os.getpid())
    place = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": size, "LOCAL_WORLD_SIZE": size}
    os.environ.update({name: str(value) for name, value in place.items()}, MASTER_ADDR="127.0.0.1", MASTER_PORT="0")
    torch.set_num_threads(1)
    device = _gpu_of(rank, size) if device_type == "cuda" else torch.device("cpu")
    use_network_of(LOOPBACK)
    join_world(device, init_method=f"file://{folder}/store", rank=rank, world_size=size)
    while True:
        try:
            function, args, kwargs = pipe.recv()
            result = pickle.dumps((function(*args, **kwargs), None))
            # Left to the garbage collector, their process groups would pile up to a thousand polling threads.
            while BUILT:
                if vars(worker := BUILT.pop()):
                    worker.close()
            dismiss_followers()  # a session leaves its watchdog, which would kill this rank while it is stopped
            pipe.send_bytes(result)
        except BaseException:
            pipe.send((None, traceback.format_exc()))


if __name__ == "__main__":
    descriptor, rank, size = map(int, sys.argv[1:4])
    os.set_inheritable(descriptor, False)
    from tests.support import pool  # as `__main__`, this module would have a second `BUILT`

    pool._serve(Connection(descriptor), rank, size, *sys.argv[4:])
