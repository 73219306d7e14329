"""Tasks: their rows, their reward, their workflow and their evaluation."""

from dataclasses import dataclass, field
from typing import Any

from rlcore.config.rules import NO_CONTROL_CHARACTERS, NOT_EMPTY, Rule, above, at_least, at_most, below, one_of, setting
from rlcore.config.schema.models import RewardModelConfig

PRESETS: dict[str, dict[str, float]] = {
    "greedy": {"temperature": 0.0},
    "standard": {"temperature": 0.7, "top_k": 50, "top_p": 0.95},
    "liberal": {"temperature": 0.85, "top_k": 2000},
}
_SEPARATOR = Rule(
    lambda text: text == "tab" or (len(text) == 1 and text not in '"\r\n'), "must be one character, or tab"
)


@dataclass
class Location:
    """Where rows come from. No set inherits these."""

    path: str | None = setting(None, NOT_EMPTY, basic=True)
    """A file, a pattern, a folder, a hub name or a database URL."""
    revision: str | None = setting(None, NOT_EMPTY)
    """A branch, tag or commit, where the path is a hub name; null is `main`."""
    subset: str | None = setting(None, NOT_EMPTY)
    """The subset of a data set of the hub or of `save_to_disk`."""
    split: str | None = setting(None, NOT_EMPTY)
    """The split of such a data set; null is `train` for training."""
    table: str | None = setting(None, NOT_EMPTY)
    """The table or view, where the path is a database URL."""
    loader: str | None = setting(None, NOT_EMPTY)
    """`file.py:function` that reads the rows."""
    separator: str | None = setting(None, _SEPARATOR)
    """Between a table's cells: one character, or `tab`; null goes by the header."""
    max_rows: int | None = setting(None, at_least(1))
    """Read only the first rows."""


@dataclass
class Filters:
    """An evaluation set does not inherit these: it would silently become another benchmark."""

    drop_overlong: bool = False
    """Leave out the rows that are too long, and count them."""
    deduplicate: bool = False
    """Leave out rows that repeat a prompt and its answer."""


@dataclass
class DataConfig(Filters, Location):
    prompt_key: str = setting("prompt", NOT_EMPTY, basic=True)
    """The column of prompts."""
    answer_key: str = setting("answer", NOT_EMPTY, basic=True)
    """The column of answers; the default also finds verl's and TRL's."""
    source_key: str = setting("data_source", NOT_EMPTY)
    """The column by which an evaluation is split."""
    response_key: str = setting("response", NOT_EMPTY, basic=True)
    """The column of replies for SFT."""
    chosen_key: str = setting("chosen", NOT_EMPTY, basic=True)
    """The column of preferred replies for DPO."""
    rejected_key: str = setting("rejected", NOT_EMPTY, basic=True)
    """The column of rejected replies for DPO."""
    ignore_columns: list[str] = field(default_factory=list)
    """Columns such as `input`, `system` or `tools` that are not meant for the model."""
    system_prompt: str | None = setting(None, NO_CONTROL_CHARACTERS, basic=True)
    """Added to prompts that have no system message."""
    prompt_suffix: str | None = setting(None, NO_CONTROL_CHARACTERS)
    """Added to each prompt's last message."""
    reply_prefix: str | None = setting(None, NO_CONTROL_CHARACTERS)
    """Text with which every reply starts; it is not trained on."""
    reply_format: str | None = setting(None, one_of("tags", "boxed", "hashes"))
    """The form that the prompts ask for, whose share an evaluation reports."""
    use_chat_template: bool = True
    """False gives the model the text as it is."""
    chat_template_args: dict[str, Any] = field(default_factory=dict)
    """Further variables of the chat template."""
    max_prompt_tokens: int | None = setting(None, at_least(1))
    """A longer prompt is an error."""
    max_row_mib: float = setting(4.0, above(0), at_most(1024))
    """A larger row is an error."""


@dataclass
class RewardPartConfig:
    name: str | None = setting(None, NOT_EMPTY)
    """A built-in, or your function; null is the built-in that has the part's own name."""
    args: dict[str, Any] = field(default_factory=dict)
    """Further keyword arguments for it."""
    weight: float = 1.0
    """Multiplies it; a part of weight 0 is only logged."""


@dataclass
class RuleConfig:
    """A reward that functions compute."""

    name: str | None = setting(None, NOT_EMPTY)
    """A built-in, `file.py:function` or `package.module:function`; without this or parts, it is the recipe's."""
    args: dict[str, Any] = field(default_factory=dict)
    """Further keyword arguments for the reward."""
    parts: dict[str, RewardPartConfig] = field(default_factory=dict)
    """Functions whose weighted sum is the reward."""


@dataclass
class RewardConfig(RuleConfig):
    name: str | None = setting("math", NOT_EMPTY, basic=True)
    """A built-in, `file.py:function` or `package.module:function`; with parts or a reward model, the default is
    null."""
    pass_score: float = 1.0
    """The least reward that passes, where there is no `accuracy`."""
    timeout: float = setting(30.0, above(0), below(1_000_000))
    """Seconds per call."""
    concurrency: int = setting(4, at_least(1), at_most(512))
    """Calls at once, each in a process."""
    retries: int = setting(0, at_least(0), at_most(10))
    """How often a failed call is repeated."""
    retry_seconds: float = setting(1.0, at_least(0), at_most(3600))
    """The wait before the first repeat; it doubles."""
    max_failure_ratio: float = setting(0.5, above(0), at_most(1))
    """The run stops when a larger share of a set's recent samples has failed. Those that only hit a limit are fine."""
    model: RewardModelConfig = field(default_factory=RewardModelConfig)
    """A learned reward."""


@dataclass
class SetWorkflowConfig:
    name: str | None = setting(None, NOT_EMPTY)
    """Null is the recipe's workflow."""
    args: dict[str, Any] = field(default_factory=dict)
    """Further keyword arguments for it."""
    max_turns: int | None = setting(None, at_least(1))
    """Null is `workflow.max_turns`."""
    max_tokens: int | None = setting(None, at_least(1))
    """Null is `workflow.max_tokens`."""


@dataclass
class WorkflowConfig:
    name: str = setting("simple", NOT_EMPTY, basic=True)
    """`simple`, `math`, `calculator`, `file.py:function` or `package.module:function`."""
    args: dict[str, Any] = field(default_factory=dict)
    """Further keyword arguments for it."""
    max_turns: int = setting(8, at_least(1))
    """The model's turns in an episode."""
    max_tokens: int | None = setting(None, at_least(1))
    """All that follows the prompt; null is `max_turns` x (`rollout.max_new_tokens` + 512 for an observation)."""
    timeout: float = setting(600.0, above(0), below(1_000_000))
    """Seconds that an episode may spend outside the model's turns."""
    concurrency: int | None = setting(None, at_least(1))
    """Episodes at once; null is all."""


@dataclass
class SetConfig(DataConfig):
    reward: RuleConfig = field(default_factory=RuleConfig)
    workflow: SetWorkflowConfig = field(default_factory=SetWorkflowConfig)


@dataclass
class MixedSetConfig(SetConfig):
    weight: float | None = setting(None, above(0))
    """The set's share of each step, relative to the others'; null is that of its rows."""


@dataclass
class CurriculumConfig:
    name: str | None = setting(None, one_of("difficulty", "pass_rate"))
    """Easy rows first, or fewer of those that always pass or fail."""
    key: str = setting("difficulty", NOT_EMPTY)
    """The column of difficulties."""
    levels: list[str] = setting([], NOT_EMPTY)
    """Its values from easy to hard, if they are no numbers."""
    window: int = setting(8, at_least(2), at_most(31))
    """How many of a task's last samples count."""
    revisit: float = setting(0.1, at_least(0.001), at_most(1))
    """The chance that a task which always passes or fails is taken."""


@dataclass
class TrainingDataConfig(DataConfig):
    sets: dict[str, MixedSetConfig] = field(default_factory=dict)
    """Several sets to mix, in place of `data.path`."""
    shuffle: bool = True
    """False keeps the files' order."""
    curriculum: CurriculumConfig = field(default_factory=CurriculumConfig)


@dataclass
class EvalSampling:
    preset: str | None = setting(None, one_of(*PRESETS))
    """How replies are sampled; null is `greedy`."""
    temperature: float | None = setting(
        None, Rule(lambda value: value == 0 or value >= 0.01, "must be 0, or from 0.01")
    )
    """Replaces the preset's temperature."""
    top_k: int | None = setting(None, at_least(0))
    """Replaces the preset's top-k; 0 is no limit."""
    top_p: float | None = setting(None, above(0), at_most(1))
    """Replaces the preset's top-p."""
    passes: int | None = setting(None, at_least(1), at_most(4096))
    """Samples of each row; null is 1."""
    max_new_tokens: int | None = setting(None, at_least(1))
    """The longest reply; null is `rollout.max_new_tokens`."""


@dataclass
class EvalSetConfig(EvalSampling, SetConfig):
    pass


@dataclass
class EvalConfig(EvalSampling):
    every: int = setting(50, at_least(0), basic=True)
    """Steps between evaluations, or 0 for none; there is always one before training and one at the end."""
    metric: str = setting("reward", one_of("reward", "loss"))
    """The `reward` of the model's replies, or the `loss` on the rows' own."""
    sets: dict[str, EvalSetConfig] = setting({}, basic=True)
    """Held-out sets. Each takes its columns and rendering from `data`, and its sampling from `eval`."""
