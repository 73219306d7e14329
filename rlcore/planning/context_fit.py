"""Fitting a plan's prompts and replies into the model's context, as a run would."""

from dataclasses import replace

from rlcore.config.schema import Recipe
from rlcore.core.errors import UserError
from rlcore.planning.workload import Workload

USUAL_PROMPT_TOKENS = 512


def workload_within(
    recipe: Recipe, context: int, prompt_tokens: int | None, reply_tokens: int | None
) -> tuple[Workload, str]:
    """The lengths to plan for, and a note for the user if they are less than the recipe's limits.

    `prompt_tokens` and `reply_tokens` replace those limits.
    """
    limits = [own.max_prompt_tokens for own in recipe.data.sets.values() or [recipe.data]]
    work = Workload.of(recipe, prompt_tokens or max(limit or USUAL_PROMPT_TOKENS for limit in limits))
    work = replace(work, reply=reply_tokens or work.reply)
    if work.length(1) <= context:
        return work, ""
    # A run gives every reply its whole limit, but ends an episode of several turns where the context ends.
    turn = recipe.rollout.max_new_tokens
    least_reply = reply_tokens or (min(turn, context // 2) if recipe.is_supervised else turn)
    if (prompt_tokens or 1) + least_reply > context:
        key = "--reply-tokens" if reply_tokens else "rollout.max_new_tokens"
        room = f"a prompt of {prompt_tokens:,} tokens" if prompt_tokens else "a prompt"
        raise UserError(
            f"{key}={least_reply} leaves no room for {room} in the model's context of {context:,}; "
            "lower it, or extend the context with model.config_overrides"
        )
    prompt = min(work.prompt, context - least_reply)
    notes = []
    if prompt < work.prompt:
        notes.append(f"prompts of at most {prompt:,} tokens, not {work.prompt:,}, and a run refuses longer ones")
    if context - prompt < work.reply:
        notes.append(f"at most {context - prompt:,} tokens after a prompt, not {work.reply:,}")
    note = f"The model's context of {context:,} tokens allows {', and '.join(notes)}."
    return replace(work, prompt=prompt, reply=context - prompt), note
