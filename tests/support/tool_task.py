"""A task of two turns. Only the tool knows the digit, and it tells it only when it is asked with a small letter."""

from tests.support.runs import write_jsonl

WORKFLOW = """
async def ask(episode):
    call, secret = await episode.generate(max_new_tokens=1), "37"[episode.seed % 2]
    has_asked = call.text.islower() and len(call.text) == 1
    episode.add_message("tool", secret if has_asked else "?")
    said = (await episode.generate(max_new_tokens=1)).text
    is_right = has_asked and said == secret
    hints = 0.2 * has_asked + 0.2 * said.isdigit() + 0.3 * (said in ("3", "7"))
    return {"score": hints + is_right, "accuracy": is_right}
"""


def tool_task(folder):
    """Overrides for the tiny recipe."""
    (folder / "tool.py").write_text(WORKFLOW)
    rows = write_jsonl(folder / "tool.jsonl", [{"prompt": "?"}] * 32)
    workflow = f"workflow.name={folder}/tool.py:ask workflow.max_tokens=32 reward.name=null"
    return f"{workflow} data.path={rows} eval.sets.heldout.path={rows}"
