"""The built-in workflows, and loading the user's."""

from types import ModuleType

from rlcore.config.sets import SetSpec
from rlcore.core.errors import UserError, suggest
from rlcore.core.user_code import load_function
from rlcore.workflows.calculator import calculator
from rlcore.workflows.definition import Workflow
from rlcore.workflows.episode import Episode

_ASK_FOR_TAGS = "First reason between <think> and </think>. Then give only the result, between <answer> and </answer>."


async def _one_turn(episode: Episode) -> None:
    await episode.generate()


WORKFLOWS = {"simple": Workflow(_one_turn), "math": Workflow(_one_turn, [], _ASK_FOR_TAGS), "calculator": calculator}


def workflow_of(spec: SetSpec, loaded: dict[str, ModuleType]) -> Workflow:
    """The sets that name one file share its module in `loaded`."""
    key, name = f"{spec.workflow_key}.name", spec.workflow.name
    if ":" not in name and name not in WORKFLOWS:
        raise UserError(f"{key}={name} is neither a built-in workflow nor file.py:function; {suggest(name, WORKFLOWS)}")
    found = WORKFLOWS.get(name) or load_function(name, key, loaded=loaded)
    workflow = found if isinstance(found, Workflow) else Workflow(found)
    workflow.check(f"{key}={name}", spec.workflow.args)
    return workflow
