"""What to simulate. Importing this imports no PyTorch."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Job:
    recipe: str
    overrides: tuple[str, ...] = ()
    gpus: int | None = None  # by default, the fewest that the recipe's layout needs
    rank: int = 0
    layers: int | None = None  # in place of the model's own number
    prompt_tokens: int | None = None  # the defaults are those of `rlcore plan`
    reply_tokens: int | None = None
    memory_gib: float = 80  # of each GPU; it sizes the micro-batches, unless the recipe does
