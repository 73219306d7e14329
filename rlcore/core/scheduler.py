"""What Slurm's environment says about this job, and what launch/slurm.sh needs to hear."""

import math
import os
import time
from pathlib import Path


def job_id() -> str | None:
    """It outlasts a requeue."""
    return os.environ.get("SLURM_JOB_ID")


def time_to_stop(margin_seconds: float) -> float:
    """As a `time.time()`. Of a short allocation, at least half is used."""
    end = os.environ.get("SLURM_JOB_END_TIME", "")
    if not end.isdecimal() or not int(end):
        return math.inf
    return int(end) - min(margin_seconds, (int(end) - time.time()) / 2)


def ask_for_requeue() -> None:
    """Through a file, because torchrun hides the exit status."""
    if file := os.environ.get("RLCORE_REQUEUE_FILE"):
        Path(file).touch()
