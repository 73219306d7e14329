"""Ranks that outlive a test, because importing Megatron costs more than most tests do."""

import gc
import multiprocessing
import os
import signal
import traceback
from multiprocessing.connection import wait
from unittest.mock import patch

import torch

from rlcore.cluster.network import LOOPBACK, join_world, use_network_of

_PRELOADED = ["rlcore.trainer.roles", "rlcore.run.train", "tests.support.oracle", "tests.support.tiny"]


class RankPool:
    """The processes look as if torchrun had started them."""

    def __init__(self, size, device_type, folder):
        context = multiprocessing.get_context("forkserver" if device_type == "cpu" else "spawn")
        context.set_forkserver_preload(_PRELOADED)
        self._pipes, self._processes = [], []
        with patch.dict(os.environ, {"CUDA_VISIBLE_DEVICES": ""} if device_type == "cpu" else {}):
            for rank in range(size):
                ours, theirs = context.Pipe()
                process = context.Process(target=_serve, args=(theirs, rank, size, device_type, folder), daemon=True)
                process.start()
                theirs.close()
                self._pipes.append(ours)
                self._processes.append(process)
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
        except BaseException:
            self.close()
            raise

    def _signal(self, number):
        for process in self._processes:
            os.kill(process.pid, number)

    def close(self):
        self.is_open = False
        for process in self._processes:
            process.kill()
            process.join()


def own_device():
    return torch.device("cuda", torch.distributed.get_rank()) if torch.cuda.is_available() else torch.device("cpu")


def _serve(pipe, rank, size, device_type, folder):
    place = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": size, "LOCAL_WORLD_SIZE": size}
    os.environ.update({name: str(value) for name, value in place.items()}, MASTER_ADDR="127.0.0.1", MASTER_PORT="0")
    torch.set_num_threads(1)
    gc.freeze()  # as the command does after its imports
    device = torch.device("cuda", rank) if device_type == "cuda" else torch.device("cpu")
    use_network_of(LOOPBACK)
    join_world(device, init_method=f"file://{folder}/store", rank=rank, world_size=size)
    while True:
        try:
            function, args, kwargs = pipe.recv()
            pipe.send((function(*args, **kwargs), None))
        except BaseException:
            pipe.send((None, traceback.format_exc()))
