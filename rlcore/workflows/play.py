"""Running a workflow to its end, its failure or its deadline."""

import asyncio
from typing import Any

from rlcore.config.schema.tasks import WorkflowConfig
from rlcore.rewards.results import Failure, Result, checked_value
from rlcore.workflows.definition import Workflow
from rlcore.workflows.episode import Episode, EpisodeState, LimitReached

CLEANUP_SECONDS = 10.0  # for the `finally` blocks of a workflow that is cancelled
_WORKFLOW = "the workflow"


async def play(workflow: Workflow, state: EpisodeState, config: WorkflowConfig) -> Result:
    """The workflow's own reward, if it returns one. It is a task of its own, so it cannot ignore the deadline."""
    state.begin()
    running = asyncio.create_task(_outcome(workflow, state, config.args))
    try:
        while not running.done() and (left := config.timeout - state.own_seconds) > 0:
            await asyncio.wait([running], timeout=max(left, 0.1))
        if not running.done():
            reason = f"it did not end within workflow.timeout={config.timeout:g} seconds of its own"
            return Failure(reason, _WORKFLOW, "timeout")
        return running.result()
    finally:
        state.is_over = True
        if running.cancel():
            await asyncio.wait([running], timeout=CLEANUP_SECONDS)


async def _outcome(workflow: Workflow, state: EpisodeState, args: dict[str, Any]) -> Result:
    returned = None
    try:
        returned = await workflow(Episode(state), **args)
    except LimitReached:
        pass
    except BaseException as error:  # even SystemExit, which would end the event loop
        if not (isinstance(error, BaseExceptionGroup) and error.split(LimitReached)[1] is None):
            return Failure.raised(error, _WORKFLOW)
    if state.conversation.tokens.turns:
        return None if returned is None else checked_value(returned, of=_WORKFLOW)
    if state.limit_hit:
        return Failure(f"the model had no turn: its first observation filled {state.limit_hit}", _WORKFLOW, "limit")
    return Failure("the model had no turn: it never awaited generate()", _WORKFLOW)
