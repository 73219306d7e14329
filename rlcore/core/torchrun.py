"""What torchrun's environment says about this process."""

import os
import signal
from contextlib import suppress
from pathlib import Path

import psutil

_AGENTS = {"torchrun", "torch.distributed.run", "rlcore.cluster.torchrun"}


def started_by_torchrun() -> bool:
    return all(name in os.environ for name in ("RANK", "LOCAL_RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT"))


def hosts_controller() -> bool:
    return not started_by_torchrun() or os.environ["RANK"] == "0"


def restart_count() -> int:
    return int(os.environ.get("TORCHELASTIC_RESTART_COUNT", 0))


def max_restarts() -> int:
    return int(os.environ.get("TORCHELASTIC_MAX_RESTARTS", 0)) if started_by_torchrun() else 0


def restarting_agent() -> psutil.Process | None:
    """torchrun's own process, if it restarts failed ranks. A wrapper script may stand in between."""
    with suppress(psutil.Error):
        for parent in psutil.Process().parents() if max_restarts() else ():
            if _AGENTS & {Path(word).name for word in parent.cmdline()[:4]}:
                return parent
    return None


def prevent_restart() -> None:
    """torchrun retries every exit status but 0, and only a signal makes it give up."""
    if restart_count() < max_restarts() and (agent := restarting_agent()):
        with suppress(ValueError):  # off the main thread
            signal.signal(signal.SIGTERM, signal.SIG_IGN)  # it passes the signal back
        agent.terminate()
