"""What torchrun's environment says about this process."""

import os


def started_by_torchrun() -> bool:
    return all(name in os.environ for name in ("RANK", "LOCAL_RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT"))


def hosts_controller() -> bool:
    return not started_by_torchrun() or os.environ["RANK"] == "0"
