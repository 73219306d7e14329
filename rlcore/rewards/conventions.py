"""What a reward function can ask for by name: in rlcore's own terms, in verl's, or in TRL's."""

from collections.abc import Sequence
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

OWN = ("prompt", "response", "answer", "row", "messages", "finish_reason", "response_ids")
VERL = ("data_source", "solution_str", "ground_truth", "extra_info")
TRL = ("prompts", "completions", "completion_ids", "trainer_state", "log_metric", "log_extra")


@dataclass(frozen=True)
class RewardInputs:
    prompt: str
    response: str  # the model's last turn
    answer: Any
    row: dict[str, Any]
    messages: list[dict[str, Any]]
    finish_reason: str
    response_ids: Sequence[int] = ()  # the model's own tokens, of all turns
    transcript: str = ""  # all that follows the prompt
    data_source: str = ""
    prompt_messages: int | None = None  # how many of `messages` are the prompt; None if the row's is plain text
    step: tuple[int, int] = (0, 0)  # the steps done, and all of the run's


def sample_arguments(inputs: RewardInputs) -> dict[str, Any]:
    verl = inputs.data_source, inputs.transcript, inputs.answer, inputs.row.get("extra_info") or {}
    return {name: getattr(inputs, name) for name in OWN} | dict(zip(VERL, verl, strict=True))


def batch_arguments(batch: Sequence[RewardInputs], columns: Sequence[str], logged: dict[str, float]) -> dict[str, Any]:
    """As in TRL, every column is a list, with None where a row lacks it. `log_metric` fills `logged`."""
    names = dict.fromkeys([*columns, *(name for each in batch for name in each.row if isinstance(name, str))])
    done, steps = batch[0].step
    return {name: [each.row.get(name) for each in batch] for name in names if name != "prompt" or name in columns} | {
        "prompts": [each.messages[: each.prompt_messages] if each.prompt_messages else each.prompt for each in batch],
        "completions": [
            each.messages[each.prompt_messages :] if each.prompt_messages else each.transcript for each in batch
        ],
        "completion_ids": [list(each.response_ids) for each in batch],
        "trainer_state": SimpleNamespace(global_step=done, max_steps=steps),
        "log_metric": lambda name, value: logged.update({str(name): float(value)}),
        "log_extra": lambda *_, **__: None,
    }
