"""What torchrun's environment says about this process."""

import os
import signal


def started_by_torchrun() -> bool:
    return all(name in os.environ for name in ("RANK", "LOCAL_RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT"))


def hosts_controller() -> bool:
    return not started_by_torchrun() or os.environ["RANK"] == "0"


def restart_count() -> int:
    return int(os.environ.get("TORCHELASTIC_RESTART_COUNT", 0))


def max_restarts() -> int:
    return int(os.environ.get("TORCHELASTIC_MAX_RESTARTS", 0)) if started_by_torchrun() else 0


def prevent_restart() -> None:
    """torchrun retries every exit status but 0, and only a signal makes it give up."""
    if restart_count() < max_restarts():
        signal.signal(signal.SIGTERM, signal.SIG_IGN)  # it passes the signal back
        os.kill(os.getppid(), signal.SIGTERM)
