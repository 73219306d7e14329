"""A group as JSON, in stores and checkpoints. docs/experience.md has the format."""

import json
import math
from typing import Any, get_args

import numpy as np
from numpy.typing import NDArray

from rlcore.core.trajectory import FailureKind, FinishReason, Group, Sample, Score, Trajectory

Record = dict[str, Any]


def as_text(record: Record) -> str:
    """One line of ASCII, which any database keeps, whatever its encoding and whatever the record's text holds."""
    return json.dumps(record, separators=(",", ":"))


def record_of(group: Group) -> Record:
    return {
        "draw": group.draw,
        "set": group.task_set,
        "prompt": group.prompt,
        "prompt_ids": group.prompt_ids.tolist(),
        "samples": [_sample_record(sample) for sample in group.samples],
    }


def group_of(record: Record) -> Group:
    """Raises ValueError, with the fault, for what `record_of` cannot have made."""
    try:
        prompt_ids, samples = _numbers(record, "prompt_ids", np.int32), tuple(map(_sample, record["samples"]))
        if not len(prompt_ids) or not samples:
            raise ValueError("it needs prompt_ids and samples")
        return Group(int(record["draw"]), str(record["prompt"]), prompt_ids, samples, str(record["set"]))
    except KeyError as error:
        raise ValueError(f"it lacks {error}") from None
    except (TypeError, AttributeError, OverflowError) as error:
        raise ValueError(f"a value has the wrong type: {error}") from None


def _sample_record(sample: Sample) -> Record:
    trajectory, score = sample.trajectory, sample.score
    return {
        "response": sample.response,
        "reward": score.reward if score else None,
        "parts": score.parts if score else {},
        "failure": sample.failure,
        "finish_reason": trajectory.finish_reason,
        "turns": sample.turns,
        "replica": trajectory.replica,
        "ids": trajectory.ids.tolist(),
        "mask": trajectory.mask.astype(int).tolist(),
        "logprobs": trajectory.logprobs.tolist(),
        "versions": trajectory.versions.tolist(),
    }


def _sample(record: Record) -> Sample:
    kinds = {"ids": np.int32, "mask": np.bool_, "logprobs": np.float32, "versions": np.int32}
    ids, mask, logprobs, versions = (_numbers(record, name, kind) for name, kind in kinds.items())
    if not len(ids) == len(mask) == len(logprobs) == len(versions):
        raise ValueError(f"a sample's {', '.join(kinds)} differ in length")
    if record["finish_reason"] not in get_args(FinishReason):
        raise ValueError(f"{record['finish_reason']!r:.40} is no finish_reason")
    score = None
    failure: Any = record.get("failure")  # format 1 names no failure, and leaves out each sample that had one
    if failure not in (None, *get_args(FailureKind)):
        raise ValueError(f"{failure!r:.40} is no kind of failure")
    if record["reward"] is None:
        failure = "unavailable"
    else:
        parts = {name: value for name, value in record["parts"].items() if math.isfinite(value)}  # format 1 has NaNs
        score = Score(_finite(record["reward"]), parts)
    trajectory = Trajectory(ids, mask, logprobs, versions, record["finish_reason"], int(record["replica"]))
    return Sample(trajectory, str(record["response"]), score, int(record["turns"]), failure=failure)


def _numbers(record: Record, name: str, kind: type) -> NDArray[Any]:
    exact = np.array(record[name], np.float64)
    if exact.ndim != 1 or not (np.abs(exact) < 2**31).all() or (kind is not np.float32 and (exact % 1).any()):
        raise ValueError(f"{name} must be a list of {'finite' if kind is np.float32 else 'whole'} numbers")
    return exact.astype(kind)


def _finite(value: Any) -> Any:
    if not math.isfinite(value):
        raise ValueError(f"a reward is {value}")
    return value
