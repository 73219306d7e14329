"""A task of two turns. Only the tool knows the digit, and it tells it only when it is asked with a small letter."""

from itertools import product

from tests.support.runs import write_jsonl

WORKFLOW = """
async def ask(episode):
    call, secret = await episode.generate(max_new_tokens=1), "37"[episode.seed % 2]
    has_asked = call.text.islower() and len(call.text) == 1
    episode.add_text("=" + (secret if has_asked else "?"))
    is_right = (await episode.generate(max_new_tokens=1)).text == secret and has_asked
    return {"score": 0.2 * has_asked + is_right, "accuracy": is_right}
"""
TWO_TURNS = """
async def flow(episode):
    await episode.generate(stop="e")
    episode.add_message("user", "go on")
    return sum(map(str.islower, (await episode.generate()).text)) / 12
"""


def two_turns(folder, model):
    """Overrides for the tiny recipe: a simpler task, whose first turn may end at a stop string."""
    (folder / "flow.py").write_text(TWO_TURNS)
    return f"model.path={model} workflow.name={folder}/flow.py:flow workflow.max_tokens=64 reward.name=null"


def tool_task(folder):
    """Overrides for the tiny recipe."""
    (folder / "tool.py").write_text(WORKFLOW)
    rows = write_jsonl(folder / "tool.jsonl", [{"prompt": "?"}] * 32)
    workflow = f"workflow.name={folder}/tool.py:ask workflow.max_tokens=32 reward.name=null"
    return f"{workflow} data.path={rows} eval.sets.heldout.path={rows}"


def warm_up_to_guess(folder):
    """A random model would never find the reward. These rows teach the form, and nothing of the task."""
    rows = [{"prompt": "?", "response": f"{call}={told}{said}"} for call, told, said in product("aXYZ", "37?", "37")]
    return f"sft.path={write_jsonl(folder / 'guesses.jsonl', rows)} sft.steps=15 sft.lr=3e-3 sft.prompts_per_step=24"
