"""The process in which a reward runs: on a main thread of its own, where it can be killed."""

import os
import signal
import threading
import time
from multiprocessing.connection import Connection

from rlcore.core.errors import UserError
from rlcore.core.user_code import users_traceback
from rlcore.tasks.reward_function import RewardFunction


def serve(descriptor: int) -> None:
    """Each answer is a pair: a result, and the text of an error."""
    threading.Thread(target=_die_with_parent, args=(os.getppid(),), daemon=True).start()
    os.set_inheritable(descriptor, False)
    connection = Connection(descriptor)
    try:
        reward = RewardFunction(*connection.recv())
        connection.send((reward.answer_need, None))
        while True:
            inputs = connection.recv()
            try:
                connection.send((reward(inputs), None))
            except Exception as error:
                connection.send((None, users_traceback(error)))
    except UserError as error:
        connection.send((None, str(error)))
    except (EOFError, ConnectionError):
        os.killpg(0, signal.SIGKILL)


def _die_with_parent(parent: int) -> None:
    """Even if the controller was killed outright while a reward hangs. This process leads its own group."""
    while os.getppid() == parent:
        time.sleep(1)
    os.killpg(0, signal.SIGKILL)
