"""The models of a run, and what they are trained on."""

from typing import Literal

Role = Literal["policy", "reference", "critic", "reward"]
ObjectiveName = Literal["reinforcement", "sft", "dpo", "value"]


def role_trained_by(objective: ObjectiveName) -> Role:
    return "critic" if objective == "value" else "policy"
