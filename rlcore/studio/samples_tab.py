"""The Samples tab: choosing a run, a step and a group, and following a run that is still going."""

from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import streamlit as st

from rlcore.run.log import sampled_steps, samples_file
from rlcore.studio import address
from rlcore.studio.sample_cards import SampledStep, cards_of, outcome_of, read_step
from rlcore.studio.sample_view import show_cards
from rlcore.studio.widgets import REFRESH_SECONDS, problems_shown, show_text


class _Choice(NamedTuple):
    run: Path
    step: int
    written_at: int  # a resumed run writes a step anew
    group: int


def samples_tab(runs: dict[str, Path]) -> None:
    """`runs` are the chosen runs' folders, by name."""
    st.session_state.pop("drawn samples", None)
    _controls(runs)
    if choice := st.session_state["drawn samples"]:
        with problems_shown("The samples cannot be read"):
            group = _step(choice.run, choice.step, choice.written_at).groups[choice.group]
            show_cards(cards_of(group), identity=repr(choice))


@st.fragment(run_every=REFRESH_SECONDS)
def _controls(runs: dict[str, Path]) -> None:
    """Only this part is renewed all the time. The samples are drawn again when the choice has changed."""
    choice = None
    with problems_shown("The samples cannot be read"):
        choice = _choose(runs)
    if st.session_state.setdefault("drawn samples", choice) != choice:
        st.rerun()


def _choose(runs: dict[str, Path]) -> _Choice | None:
    for_run, for_step, for_group, for_following = st.columns([4, 2, 4, 3], vertical_alignment="bottom")
    if not set(address.read("samples") or runs) & set(runs):  # that run is no longer among the chosen ones
        address.forget("samples", "step", "group")
    names = list(runs)
    run = runs[for_run.selectbox("Run", names, **address.one_of("samples", names, pin=True, resets=["step", "group"]))]
    if not (steps := sampled_steps(run)[::-1]):
        st.info("This run has no samples yet. They appear here as soon as its first step has them.")
        return None
    follows = for_following.toggle("Follow the run", **address.one_of("live", [False, True]))
    with for_step:
        step = _choose_step(run, steps, follows=follows)
    sampled = _step(run, step, written_at := _written_at(samples_file(run, step)))
    if groups := {number: f"{number}: {outcome_of(samples)}" for number, samples in sampled.groups.items()}:
        choice = address.one_of("group", list(groups), resets=["live"], labels=groups.values())
        group = for_group.selectbox("Group", groups, format_func=groups.__getitem__, **choice)
    _say_where(step, steps[0])
    if sampled.damage or not groups:
        show_text(sampled.damage or "This step's file has no samples.")
    return _Choice(run, step, written_at, group) if groups else None


def _choose_step(run: Path, steps: list[int], *, follows: bool) -> int:
    """A reader stays at their step while new ones arrive. One who stops following stays at the step that they see."""
    followed_run, followed_step = st.session_state.pop("followed step", (None, None))
    default = followed_step if followed_run == run and followed_step in steps and not follows else steps[0]
    if follows:
        address.forget("step", "group")
        st.session_state["followed step"] = run, default
    choice = address.one_of("step", steps, default, pin=not follows, resets=["group", "live"])
    step: int = st.selectbox("Step", steps, **choice)
    return step


def _say_where(step: int, newest: int) -> None:
    """The line is always there, so that the samples below it do not move when a new step arrives."""

    def go_to_newest() -> None:
        address.forget("step", "group")

    with st.container(horizontal=True, vertical_alignment="center"):
        if address.read("step") not in (None, [str(step)]):
            st.caption("The step in the address has no samples, so this is the newest one.", width="content")
        else:
            st.caption(
                f"The newest step is {newest}." if step < newest else "This is the newest step.", width="content"
            )
        st.button("Go to the newest", type="tertiary", disabled=step == newest, on_click=go_to_newest)
        st.caption("Shading shows white space, and ∎ marks where a text ends.", text_alignment="right")


def _written_at(file: Path) -> int:
    with suppress(OSError):
        return file.stat().st_mtime_ns
    return 0


@st.cache_resource(max_entries=4, show_spinner=False)
def _step(run: Path, step: int, written_at: int) -> SampledStep:
    return read_step(run, step)
