"""The process in which rewards run: on a main thread of their own, where they can be killed."""

import os
import signal
import threading
import time
from multiprocessing.connection import Connection
from types import ModuleType

from rlcore.core.errors import UserError
from rlcore.rewards.function import RewardFunction


def serve(descriptor: int) -> None:
    """It answers with what each function needs, or with the text of an error; and then each call with its results."""
    threading.Thread(target=_die_with_parent, args=(os.getppid(),), daemon=True).start()
    os.set_inheritable(descriptor, False)
    connection = Connection(descriptor)
    try:
        modules: dict[str, ModuleType] = {}
        code, named = connection.recv()
        code.use()
        functions = [RewardFunction(key, name, args, modules) for key, name, args in named]
        connection.send([function.needs for function in functions])
        while True:
            number, batch = connection.recv()
            connection.send(functions[number](batch))
    except UserError as error:
        connection.send(str(error))
    except (EOFError, ConnectionError):
        os.killpg(0, signal.SIGKILL)


def _die_with_parent(parent: int) -> None:
    """Even if the controller was killed outright while a reward hangs. This process leads its own group."""
    while os.getppid() == parent:
        time.sleep(1)
    os.killpg(0, signal.SIGKILL)
