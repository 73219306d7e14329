"""The Samples tab: what the model wrote in a step."""

import math
from collections import defaultdict
from pathlib import Path
from typing import Any

import streamlit as st

from rlcore.run.log import read_samples, sampled_steps
from rlcore.studio.widgets import problems_shown, show_text

_FAILURES = {
    "error": ", failed",
    "timeout": ", timed out",
    "limit": ", unscored at a limit",
    "unavailable": ", left out",
}


def samples_tab(runs: dict[str, Path]) -> None:
    """`runs` are the chosen runs' folders, by name."""
    left, middle, right = st.columns(3)
    run = runs[left.selectbox("Run", list(runs))]
    if not (steps := sampled_steps(run)):
        st.info("This run has no samples yet.")
        return
    step = middle.selectbox("Step", steps[::-1], key=f"step {run}")
    groups = defaultdict(list)
    with problems_shown("The samples cannot be read"):
        lines = read_samples(run, step)
        for sample in lines.rows:
            groups[sample["group"]].append(sample)
        if lines.damage:
            show_text(lines.damage)
    if not groups:
        return
    group = groups[right.selectbox("Group", list(groups), format_func=lambda own: f"{own}: {_rewards_of(groups[own])}")]
    with st.container(border=True):
        st.caption("Prompt, as the model got it")
        show_text(group[0]["prompt"])
    for sample in sorted(group, key=lambda each: -math.inf if each["reward"] is None else each["reward"], reverse=True):
        with st.container(border=True):
            score, text = st.columns([1, 5])
            reward = "No reward" if sample["reward"] is None else f"Reward {sample['reward']:.4g}"
            failure = _FAILURES.get(sample.get("failure", ""), "")
            cut_off = ", cut off" if sample["finish_reason"] == "length" else ""
            score.markdown(f"**{reward}**{failure}{cut_off}")
            with text:
                show_text(sample["response"])


def _rewards_of(group: list[dict[str, Any]]) -> str:
    rewards = [sample["reward"] for sample in group if sample["reward"] is not None]
    if len(set(rewards)) > 1:
        return f"rewards from {min(rewards):.3g} to {max(rewards):.3g}"
    return f"every reward is {rewards[0]:.3g}" if rewards else "no rewards"
