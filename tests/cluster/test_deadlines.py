import socket
import threading
from contextlib import closing

from rlcore.cluster.deadlines import Deadline, StackServer, describe_hang
from rlcore.cluster.network import LOOPBACK


def test_a_hang_names_the_ranks_at_work_with_their_stacks():
    stuck, ready, released = [], threading.Event(), threading.Event()

    def stuck_in_a_collective():
        stuck.append(StackServer(LOOPBACK))
        with closing(stuck[0]), stuck[0].busy():
            ready.set()
            released.wait()

    threading.Thread(target=stuck_in_a_collective, daemon=True).start()
    ready.wait()
    with closing(StackServer(LOOPBACK)) as idle:
        message = describe_hang(Deadline("update", 5), {0: idle.contact, 1: stuck[0].contact})
    released.set()
    assert message.startswith("rank 1 did not answer in the update phase within run.deadline.update=5 seconds")
    assert "the stack of rank 1:" in message and "in stuck_in_a_collective" in message and "rank 0" not in message


def test_a_connection_without_the_secret_learns_nothing():
    with closing(StackServer(LOOPBACK)) as rank, socket.create_connection(rank.contact[:2]) as stranger:
        stranger.sendall(bytes(len(rank.contact.secret)))
        assert stranger.recv(1) == b""
