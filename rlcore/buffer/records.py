"""A group as one JSON object, in stores and in a checkpoint's buffer.jsonl. docs/experience.md describes the formats.

Formats 1 and 2 hold each token array as a JSON list, which costs seconds per million tokens. Format 3 holds ids and
log-probs as base64, and masks and versions as runs of equal values. A field's name tells its encoding, so one reader
serves all three. Only format 3 can hold supports and forks.
"""

import binascii
import json
import math
from pathlib import Path
from typing import Any, get_args

import numpy as np
from numpy.typing import NDArray

from rlcore.core.support import Support
from rlcore.core.trajectory import FailureKind, FinishReason, Fork, Group, Sample, Score, TokenIds, Trajectory

Record = dict[str, Any]
FORMAT_VERSION = 3


def as_json(record: Record) -> bytes:
    """One line of ASCII, which any database keeps, whatever its encoding and whatever the record's text holds."""
    return json.dumps(record, separators=(",", ":")).encode()


def encode_group(group: Group, origin: Record | None = None, version: int = FORMAT_VERSION) -> bytes:
    """The group's record in the given format, after the fields of `origin`."""
    fields = (origin or {}) | {"draw": group.draw, "set": group.task_set, "prompt": group.prompt}
    if group.row is not None:
        fields["row"] = _plain(group.row)
    if version < 3:
        samples = [_sample_fields(sample) | _token_lists(sample.trajectory) for sample in group.samples]
        return as_json(fields | {"prompt_ids": group.prompt_ids.tolist(), "samples": samples})
    # The base64 is spliced in. `json.dumps` would search every character of it for ones to escape.
    pieces = [as_json(fields)[:-1], b',"prompt_ids_base64":"', _base64(group.prompt_ids, "<i4"), b'","samples":[']
    for index, sample in enumerate(group.samples):
        tokens = sample.trajectory
        runs = {"mask_runs": _runs(tokens.mask), "versions_runs": _runs(tokens.versions)}
        pieces += [b"," if index else b"", as_json(_sample_fields(sample) | runs)[:-1]]
        pieces += [b',"ids_base64":"', _base64(tokens.ids, "<i4")]
        if tokens.support:
            pieces += [b'","support_sizes_base64":"', _base64(tokens.support.sizes, "<u2")]
            pieces += [b'","support_ids_base64":"', _base64(tokens.support.others, "<i4")]
        pieces += [b'","logprobs_base64":"', _base64(tokens.logprobs, "<f4"), b'"}']
    return b"".join([*pieces, b"]}"])


def _plain(value: Any) -> Any:
    """A row as JSON can hold it. What it cannot, such as a date, becomes text."""
    if isinstance(value, dict):
        return {str(name): _plain(own) for name, own in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_plain, value))
    return value if isinstance(value, str | int | float | None) else str(value)


def _sample_fields(sample: Sample) -> Record:
    tokens = sample.trajectory
    optional = {
        "forks": tokens.forks,
        "turn_lengths": tokens.turn_sizes if len(tokens.turn_sizes) > 1 else (),
        "turn_rewards": sample.score.turn_rewards if sample.score else (),
    }
    return {name: value for name, value in optional.items() if value} | {
        "response": sample.response,
        "reward": sample.score.reward if sample.score else None,
        "parts": sample.score.parts if sample.score else {},
        "failure": sample.failure,
        "finish_reason": sample.trajectory.finish_reason,
        "turns": sample.turns,
        "replica": sample.trajectory.replica,
    }


def _token_lists(tokens: Trajectory) -> Record:
    return {
        "ids": tokens.ids.tolist(),
        "mask": tokens.mask.astype(int).tolist(),
        "logprobs": tokens.logprobs.tolist(),
        "versions": tokens.versions.tolist(),
    }


def _base64(values: NDArray[Any], dtype: str) -> bytes:
    return binascii.b2a_base64(np.ascontiguousarray(values, dtype).data, newline=False)


def _runs(values: NDArray[Any]) -> list[list[int]]:
    """`[7, 7, 7, 8]` becomes `[[7, 3], [8, 1]]`."""
    if not len(values):
        return []
    ends = [*(np.flatnonzero(values[1:] != values[:-1]) + 1).tolist(), len(values)]
    return [[int(values[start]), end - start] for start, end in zip([0, *ends], ends, strict=False)]


def decode_group(record: Record) -> Group:
    """Reads any format. Raises a ValueError that names the fault if the record is damaged."""
    try:
        prompt_ids, samples = _array(record, "prompt_ids", np.int32), tuple(map(_decode_sample, record["samples"]))
        if not len(prompt_ids) or not samples:
            raise ValueError("it needs prompt_ids and samples")
        for sample in samples:
            _check_tree(sample, len(prompt_ids))
        if not isinstance(row := record.get("row"), dict | None):
            raise ValueError("its row must be an object")
        return Group(int(record["draw"]), str(record["prompt"]), prompt_ids, samples, str(record["set"]), row=row)
    except KeyError as error:
        raise ValueError(f"it lacks {error}") from None
    except (TypeError, AttributeError, OverflowError) as error:
        raise ValueError(f"a value has the wrong type: {error}") from None


def _decode_sample(record: Record) -> Sample:
    ids, logprobs = _array(record, "ids", np.int32), _array(record, "logprobs", np.float32)
    mask = _expanded_runs(record, "mask", np.bool_, len(ids))
    versions = _expanded_runs(record, "versions", np.int32, len(ids))
    if not len(ids) == len(mask) == len(logprobs) == len(versions):
        raise ValueError("a sample's ids, mask, logprobs and versions differ in length")
    if record["finish_reason"] not in get_args(FinishReason):
        raise ValueError(f"{record['finish_reason']!r:.40} is not a valid finish_reason")
    score = None
    failure: Any = record.get("failure")  # format 1 names no failure, and leaves out each sample that had one
    if failure not in (None, *get_args(FailureKind)):
        raise ValueError(f"{failure!r:.40} is not a known kind of failure")
    if record["reward"] is None:
        failure = failure if "failure" in record else "unavailable"
    elif not math.isfinite(record["reward"]):
        raise ValueError(f"a reward is {record['reward']}")
    else:
        parts = {name: value for name, value in record["parts"].items() if math.isfinite(value)}  # format 1 has NaNs
        score = Score(record["reward"], parts, turn_rewards=tuple(record.get("turn_rewards", ())))
    support = _support(record, ids) if "support_sizes_base64" in record else None
    trajectory = Trajectory(
        *(ids, mask, logprobs, versions, record["finish_reason"], int(record["replica"]), support),
        forks=tuple(Fork(*each) for each in record.get("forks", ())),
        turn_sizes=tuple(record.get("turn_lengths", ())),
    )
    return Sample(trajectory, str(record["response"]), score, int(record["turns"]), failure=failure)


def _check_tree(sample: Sample, prompt_tokens: int) -> None:
    tokens, last = sample.trajectory, -1
    for start, parent in tokens.forks:
        if type(start) is not int or not last < start < len(tokens.ids):
            raise ValueError("forks must begin at rising places among a sample's ids")
        if tokens.mask[start] if parent is None else type(parent) is not int or not -prompt_tokens <= parent < start:
            raise ValueError(f"the fork at {start} must follow an earlier token")
        last = start
    sizes = tokens.turn_sizes
    if sizes and (not all(type(size) is int and size > 0 for size in sizes) or sum(sizes) != tokens.scored):
        raise ValueError("turn_lengths must be whole numbers that add up to the model's own tokens")
    rewards = sample.score.turn_rewards if sample.score else ()
    if rewards and (len(rewards) != len(tokens.turn_lengths) or not all(map(math.isfinite, rewards))):
        raise ValueError("turn_rewards must have a finite number for each turn")


def _support(record: Record, ids: TokenIds) -> Support:
    support = Support(_array(record, "support_sizes", np.uint16), _array(record, "support_ids", np.int32))
    if len(support.sizes) != len(ids) or support.other_counts.sum() != len(support.others):
        raise ValueError("a sample's support_sizes do not fit its ids and its support_ids")
    if (np.repeat(ids, support.other_counts) == support.others).any():
        raise ValueError("support_ids must leave out the token that was drawn")
    return support


def _array(record: Record, name: str, dtype: type) -> NDArray[Any]:
    """From the field `NAME_base64`, or from the list of an earlier format."""
    if name in record:
        return _from_list(record[name], name, dtype)
    try:
        data = binascii.a2b_base64(record[f"{name}_base64"], strict_mode=True)
        values: NDArray[Any] = np.frombuffer(data, np.dtype(dtype).newbyteorder("<")).astype(dtype)
    except ValueError:
        raise ValueError(f"{name}_base64 must be the base64 of {np.dtype(dtype).itemsize}-byte numbers") from None
    if dtype is np.float32 and not np.isfinite(values).all():
        raise ValueError(f"{name}_base64 must hold finite numbers")
    return values


def _expanded_runs(record: Record, name: str, dtype: type, length: int) -> NDArray[Any]:
    """From the field `NAME_runs`, or from the list of an earlier format."""
    if name in record:
        return _from_list(record[name], name, dtype)
    runs = record[f"{name}_runs"]
    if not all(len(run) == 2 and all(type(number) is int for number in run) and run[1] > 0 for run in runs):
        raise ValueError(f"{name}_runs must be pairs of a whole number and its count")
    counts = [count for _, count in runs]
    if sum(counts) != length:  # checked first, because a damaged count could fill the memory
        raise ValueError(f"a sample's ids and {name}_runs differ in length")
    return np.repeat(np.array([value for value, _ in runs], dtype), np.array(counts, np.intp))


def _from_list(values: Any, name: str, dtype: type) -> NDArray[Any]:
    exact = np.array(values, np.float64)
    if exact.ndim != 1 or not (np.abs(exact) < 2**31).all() or (dtype is not np.float32 and (exact % 1).any()):
        raise ValueError(f"{name} must be a list of {'finite' if dtype is np.float32 else 'whole'} numbers")
    return exact.astype(dtype)


FILE = "buffer.jsonl"
_LINE = f"line of {FILE}"


def write_groups(state: dict[str, Any], folder: Path) -> dict[str, Any]:
    """Writes the state's groups into the folder. Returns the state as plain JSON, with a reference for each group."""
    groups: list[Group] = []

    def reference_to(group: Group) -> dict[str, int]:
        groups.append(group)
        return {_LINE: len(groups)}

    plain: dict[str, Any] = json.loads(json.dumps(state, default=reference_to))
    if groups:
        with (folder / FILE).open("wb") as file:
            file.writelines(encode_group(group) + b"\n" for group in groups)
    return plain


def read_groups(plain: dict[str, Any], folder: Path) -> dict[str, Any]:
    """The inverse of `write_groups`."""
    if not (folder / FILE).exists():
        return plain
    with (folder / FILE).open() as file:
        groups = [decode_group(json.loads(line)) for line in file]
    state: dict[str, Any] = json.loads(
        json.dumps(plain), object_hook=lambda block: groups[block[_LINE] - 1] if _LINE in block else block
    )
    return state
