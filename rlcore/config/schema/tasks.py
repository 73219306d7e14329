"""Tasks: their rows, their reward, their workflow and their evaluation."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from rlcore.config.schema.models import NO_TEACHER, RewardModelConfig, TeacherConfig
from rlcore.config.setting import (
    NO_CONTROL_CHARACTERS,
    NOT_EMPTY,
    Rule,
    above,
    at_least,
    at_most,
    below,
    block,
    needs,
    one_of,
    setting,
    shown_if,
    training_needs,
)

if TYPE_CHECKING:
    from rlcore.config.idle import KeyContext

PRESETS: dict[str, dict[str, float]] = {
    "greedy": {"temperature": 0.0},
    "standard": {"temperature": 0.7, "top_k": 50, "top_p": 0.95},
    "liberal": {"temperature": 0.85, "top_k": 2000},
}
_SEPARATOR = Rule(
    lambda text: text == "tab" or (len(text) == 1 and text not in '"\r\n'), "must be one character, or tab"
)
_URL = Rule(lambda text: text.startswith(("http://", "https://")), "must start with http:// or https://")
NO_GENERATION = "{at.recipe.algorithm.name} generates replies only for eval.sets, and with eval.metric=reward"
NO_REWARDS = (
    "distill learns from the teacher alone; to learn from rewards too, add algorithm.teacher_coef to another "
    "algorithm, such as grpo"
)
_NO_FUNCTION = "it is for the reward function, and reward.name is not set"


def _columns_read(at: "KeyContext") -> set[str]:
    """The keys of a data block's columns that the algorithm reads. `data` also passes its own on to the sets."""
    recipe = at.recipe
    without_rewards = {"sft": {"response_key"}, "dpo": {"chosen_key", "rejected_key"}, "distill": set()}
    trained_on = without_rewards.get(recipe.algorithm.name, {"answer_key"})
    evaluated = {"answer_key"} if recipe.eval.metric == "reward" else trained_on
    if any(spec.has_own_workflow and not spec.is_scored for spec in at.generated_sets):
        trained_on = trained_on | {"answer_key"}  # for `episode.answer`
    if at.parent != "data":
        return evaluated if isinstance(at.block, EvalSetConfig) else trained_on
    warm_up = {"response_key"} if recipe.sft.steps and not recipe.sft.response_key else set()
    return trained_on | warm_up | (evaluated if recipe.eval.sets else set())


def _other_columns_are_read(at: "KeyContext") -> str:
    keys = " and ".join(f"{at.parent}.{name}" for name in sorted(_columns_read(at)))
    return f"in this recipe, {at.recipe.algorithm.name} reads {keys or 'only the prompts'}"


def why_nothing_is_scored(at: "KeyContext") -> str:
    if at.recipe.is_supervised:
        return NO_GENERATION.format(at=at)
    return f"there are no eval.sets to score, and {NO_REWARDS}"


def _why_no_reward_is_called(at: "KeyContext") -> str:
    """The key usually comes from a recipe that was written for GRPO, and only null takes it out again."""
    return f"{why_nothing_is_scored(at)}. To train without a reward, set reward.name=null"


def _prompts_reach_the_model(at: "KeyContext") -> bool:
    sets = at.generated_sets if at.parent == "data" else [at.task_set]
    is_supervised = at.recipe.is_supervised or at.recipe.sft.steps > 0
    return is_supervised or not sets or any(spec.workflow.name != "command" for spec in sets)


_PROMPT_IS_SENT = needs(_prompts_reach_the_model, "under the workflow command, the program writes its own prompts")
_COLUMN_IS_READ = training_needs(lambda at: at.name in _columns_read(at), _other_columns_are_read)
_NO_SETS = needs(lambda at: at.parent != "data" or not at.block.sets, "each of data.sets has its own")
_CALLS_A_FUNCTION = needs(
    lambda at: not at.recipe.scores_replies or not at.generated_sets or any(spec.reward for spec in at.generated_sets),
    _NO_FUNCTION,
)
_SET_IS_GENERATED = needs(lambda at: at.task_set in at.generated_sets, "the model writes no replies to this set")
_BY_DIFFICULTY = needs(lambda at: at.block.name == "difficulty", "data.curriculum.name is not difficulty")
_BY_PASS_RATE = needs(lambda at: at.block.name == "pass_rate", "data.curriculum.name is not pass_rate")
_EVAL_GENERATES = needs(
    lambda at: at.recipe.eval.metric == "reward", "with eval.metric=loss, the model writes no replies"
)


@dataclass(frozen=True)
class Location:
    """Where rows come from. No set inherits these."""

    path: str | None = setting(None, NOT_EMPTY, _NO_SETS, names="rows", basic=True)
    """Where the rows are: a file, a glob pattern, a folder, a data set on the Hugging Face Hub, or a database URL."""
    revision: str | None = setting(None, NOT_EMPTY, _NO_SETS)
    """The branch, tag or commit of a data set on the Hub. Null is `main`."""
    subset: str | None = setting(None, NOT_EMPTY, _NO_SETS)
    """Which subset to read, if the path is a data set on the Hub or a folder written by `save_to_disk`."""
    split: str | None = setting(None, NOT_EMPTY, _NO_SETS)
    """Which split to read, if the path is a data set on the Hub or a folder written by `save_to_disk`. For training
    data, null is `train`."""
    table: str | None = setting(None, NOT_EMPTY, _NO_SETS)
    """Which table or view to read, if the path is a database URL."""
    loader: str | None = setting(None, NOT_EMPTY, _NO_SETS, names="code", passed="itself")
    """Your own function that reads the rows, as `file.py:function`."""
    separator: str | None = setting(None, _SEPARATOR, _NO_SETS)
    """The character between the cells of a CSV or TSV file, or `tab`. Null detects it from the header line."""
    max_rows: int | None = setting(None, at_least(1), _NO_SETS)
    """Read only this many rows, from the start. Null reads all."""


@dataclass(frozen=True)
class Filters:
    """An evaluation set does not inherit these: it would silently become another benchmark."""

    drop_overlong: bool = False
    """Leave out the rows that are too long, and report how many. With false, such a row is an error."""
    deduplicate: bool = False
    """Leave out rows that have the same prompt and answer as an earlier row."""


@dataclass(frozen=True)
class DataConfig(Filters, Location):
    prompt_key: str | None = setting("prompt", NOT_EMPTY, basic=True)
    """The column that holds the prompts. Set it to null if the rows have none, because an agent or your workflow writes
    the prompts."""
    answer_key: str = setting("answer", NOT_EMPTY, _COLUMN_IS_READ, basic=True)
    """The column that holds the reference answers. The default also finds verl's and TRL's columns:
    `reward_model.ground_truth`, `ground_truth` and `solution`."""
    source_key: str = setting("data_source", NOT_EMPTY)
    """The column that names each row's source. An evaluation reports each source separately."""
    response_key: str = setting("response", NOT_EMPTY, _COLUMN_IS_READ, basic=True)
    """For SFT: the column that holds the replies to train on."""
    chosen_key: str = setting("chosen", NOT_EMPTY, _COLUMN_IS_READ, basic=True)
    """For DPO: the column that holds the preferred replies."""
    rejected_key: str = setting("rejected", NOT_EMPTY, _COLUMN_IS_READ, basic=True)
    """For DPO: the column that holds the rejected replies."""
    ignore_columns: list[str] = setting([])
    """Columns to keep from the model. rlcore otherwise puts columns such as `input`, `system` and `tools` into the
    prompt."""
    system_prompt: str | None = setting(None, NO_CONTROL_CHARACTERS, _PROMPT_IS_SENT, multiline=True, basic=True)
    """A system message for every prompt that has none of its own."""
    prompt_suffix: str | None = setting(None, NO_CONTROL_CHARACTERS, _PROMPT_IS_SENT, multiline=True)
    """Text to append to each prompt's last message, such as an instruction on the answer's format."""
    reply_prefix: str | None = setting(None, NO_CONTROL_CHARACTERS, multiline=True)
    """Text with which every reply starts. The model continues from it, and is not trained on it."""
    reply_format: str | None = setting(None, one_of("tags", "boxed", "hashes"), resume="free")
    """The answer format that your prompts ask for: `<think>` and `<answer>` tags, a LaTeX box, or `#### 12`. An
    evaluation reports the share of replies in that format."""
    use_chat_template: bool = True
    """Render prompts with the model's chat template. With false, the model gets the plain text."""
    chat_template_args: dict[str, Any] = setting({})
    """Extra variables for the chat template, such as Qwen3's `enable_thinking`."""
    max_prompt_tokens: int | None = setting(None, at_least(1))
    """The most tokens that a prompt may have. A longer prompt is an error, or is left out with `drop_overlong`; it is
    never truncated."""
    max_row_mib: float = setting(4.0, above(0), at_most(1024), resume="free")
    """The largest size of one row, in MiB. A larger row is an error."""


@dataclass(frozen=True)
class RewardPartConfig:
    name: str | None = setting(None, NOT_EMPTY, names="code", builtins="reward")
    """The function of this part: a built-in reward, or `file.py:function`. Null is the built-in reward that is named
    like the part."""
    args: dict[str, Any] = setting({})
    """Extra keyword arguments for this part's function."""
    weight: float = 1.0
    """The part's weight in the sum. A part of weight 0 is only logged."""


@dataclass(frozen=True)
class RuleConfig:
    """A reward that functions compute."""

    name: str | None = setting(None, NOT_EMPTY, names="code", builtins="reward")
    """This set's reward function: a built-in, `file.py:function` or `package.module:function`. A set without this key
    and without `parts` uses the recipe's reward."""
    args: dict[str, Any] = setting(
        {},
        needs(
            lambda at: any(part.label is None for part in at.task_set.reward), "each of the reward's parts has its own"
        ),
    )
    """Extra keyword arguments for the reward function."""
    parts: dict[str, RewardPartConfig] = setting({})
    """Several reward functions, each under a name of your choice. The reward is their weighted sum."""


@dataclass(frozen=True)
class RewardConfig(RuleConfig):
    name: str | None = setting(
        "math",
        NOT_EMPTY,
        training_needs(lambda at: at.recipe.scores_replies or at.value is None, _why_no_reward_is_called),
        names="code",
        builtins="reward",
        basic=True,
    )
    """The reward function: a built-in such as `math` or `exact`, or your own as `file.py:function` or
    `package.module:function`. If the recipe has `reward.parts` or a reward model, the default is null."""
    args: dict[str, Any] = setting({}, needs(lambda at: at.block.name, _NO_FUNCTION))
    pass_score: float = 1.0
    """The lowest reward that counts as a pass, for example in pass@k. If the reward has a part named `accuracy`, that
    part decides instead."""
    timeout: float = setting(30.0, above(0), below(1_000_000), _CALLS_A_FUNCTION, resume="free")
    """The most seconds that one call of the reward function may take."""
    concurrency: int = setting(4, at_least(1), at_most(512), _CALLS_A_FUNCTION, resume="free")
    """How many calls of the reward function run at once, each in its own process. With episode workers, the number is
    divided among them and rounded up."""
    retries: int = setting(0, at_least(0), at_most(10), _CALLS_A_FUNCTION, resume="free")
    """How many times a failed call of the reward function is tried again."""
    retry_seconds: float = setting(1.0, at_least(0), at_most(3600), _CALLS_A_FUNCTION, resume="free")
    """Seconds to wait before the first retry. The wait doubles with each further retry."""
    max_failure_ratio: float = setting(
        0.5,
        above(0),
        at_most(1),
        training_needs(
            lambda at: at.recipe.scores_replies or any(spec.is_multi_turn for spec in at.generated_sets),
            why_nothing_is_scored,
        ),
        resume="free",
    )
    """The run stops when the reward or the workflow has failed on more than this share of a set's recent samples. An
    episode that only hits a limit does not count as failed."""
    model: RewardModelConfig = block(
        RewardModelConfig, training_needs(lambda at: at.value.path, "reward.model.path is not set", but=["path"])
    )
    """A reward model that scores each reply."""


@dataclass(frozen=True)
class SetWorkflowConfig:
    name: str | None = setting(None, NOT_EMPTY, names="code", builtins="workflow")
    """This set's workflow. Null is the recipe's `workflow.name`."""
    args: dict[str, Any] = setting({})
    """Extra keyword arguments for this set's workflow."""
    max_turns: int | None = setting(None, at_least(1))
    """The most turns of the model in an episode of this set. Null is `workflow.max_turns`."""
    max_tokens: int | None = setting(None, at_least(1))
    """The most tokens after the prompt in an episode of this set. Null is `workflow.max_tokens`."""
    history: str | None = setting(None, one_of("append", "template"))
    """How this set's later turns get their context. Null is `workflow.history`."""


@dataclass(frozen=True)
class EndpointConfig:
    host: str = setting("127.0.0.1", NOT_EMPTY, resume="free")
    """The address on which the endpoint listens. `0.0.0.0` lets other machines and containers connect."""
    port: int | None = setting(None, at_least(1), at_most(65535), resume="free")
    """The first port to try: each process takes the lowest free port from here up. Null is any free port."""
    url: str | None = setting(None, _URL, resume="free")
    """The endpoint's URL as agents are given it, with `{host}` and `{port}` filled in. Null is
    `http://{host}:{port}`."""
    ignore: list[str] = setting([], NOT_EMPTY)
    """Request fields that the endpoint ignores instead of refusing the request, such as `tool_choice`."""


@dataclass(frozen=True)
class WorkflowConfig:
    name: str = setting("simple", NOT_EMPTY, names="code", builtins="workflow", basic=True)
    """The workflow that plays each episode. `simple` generates one reply. The other built-ins are `math`, `calculator`
    and `command`; name your own as `file.py:function` or `package.module:function`."""
    args: dict[str, Any] = setting({})
    """Extra keyword arguments for the workflow."""
    max_turns: int = setting(8, at_least(1))
    """The most turns that the model may take in an episode."""
    max_tokens: int | None = setting(None, at_least(1))
    """The most tokens that may follow the prompt, counting replies and observations. Null is `max_turns` x
    (`rollout.max_new_tokens` + 512), which leaves 512 tokens for each observation."""
    endpoint: EndpointConfig = block(EndpointConfig)
    """The OpenAI- and Anthropic-compatible server through which agents call the model."""
    history: str = setting("append", one_of("append", "template"))
    """How `generate` builds the context of a later turn. `append` adds the new messages to the tokens so far.
    `template` renders the whole chat again with the chat template, as an inference server does."""
    timeout: float = setting(600.0, above(0), below(1_000_000), resume="free")
    """The most seconds that an episode may take, not counting the time in which the model generates."""
    concurrency: int | None = setting(None, at_least(1), resume="free")
    """How many episodes run at once, over all processes. Null runs all at once; for the workflow `command`, it is as
    many as each machine can hold."""
    processes: int | None = setting(None, at_least(0), at_most(256), resume="free")
    """The number of episode workers on each node: processes that play and score episodes. With 0, the controller does
    that itself. Null is 0 on one machine, and up to 4 in a Ray job on several."""


@dataclass(frozen=True)
class SetConfig(DataConfig):
    reward: RuleConfig = block(RuleConfig, _SET_IS_GENERATED, needs(lambda at: at.task_set.is_scored, NO_REWARDS))
    workflow: SetWorkflowConfig = block(
        SetWorkflowConfig,
        _SET_IS_GENERATED,
        needs(
            lambda at: at.task_set.is_multi_turn, "the workflow {at.task_set.workflow.name} has one turn", but=["name"]
        ),
    )


@dataclass(frozen=True)
class MixedSetConfig(SetConfig):
    weight: float | None = setting(None, above(0))
    """The set's share of each step, relative to the other sets' weights. Null is the set's number of rows."""
    teacher: TeacherConfig = block(
        TeacherConfig,
        NO_TEACHER,
        training_needs(lambda at: at.value.path, "{at.parent}.teacher.path is not set", but=["path"]),
    )
    """A teacher for this set alone, in place of the recipe's. It inherits no key from the `teacher` block."""


@dataclass(frozen=True)
class CurriculumConfig:
    name: str | None = setting(None, one_of("difficulty", "pass_rate"))
    """`difficulty` trains on easy rows first. `pass_rate` draws fewer of the rows that the model always passes or
    always fails. Null is no curriculum."""
    key: str = setting("difficulty", NOT_EMPTY, _BY_DIFFICULTY)
    """For `difficulty`: the column that holds each row's difficulty."""
    levels: list[str] = setting([], NOT_EMPTY, _BY_DIFFICULTY)
    """For `difficulty`: that column's values from easy to hard. Leave it empty if they are numbers."""
    window: int = setting(8, at_least(2), at_most(31), _BY_PASS_RATE)
    """For `pass_rate`: how many of a row's most recent samples are looked at."""
    revisit: float = setting(0.1, at_least(0.001), at_most(1), _BY_PASS_RATE)
    """For `pass_rate`: the chance that a row which always passes or always fails is still drawn."""


@dataclass(frozen=True)
class TrainingDataConfig(DataConfig):
    sets: dict[str, MixedSetConfig] = setting({}, shown_if(lambda at: at.value or not at.block.path))
    """Several training sets to mix, each under a name of your choice. Use this in place of `data.path`."""
    shuffle: bool = True
    """Shuffle the rows. With false, they come in the files' order."""
    curriculum: CurriculumConfig = block(CurriculumConfig)


@dataclass(frozen=True)
class EvalSampling:
    preset: str | None = setting(None, one_of(*PRESETS), _EVAL_GENERATES)
    """How an evaluation samples. `greedy` has temperature 0. `standard` has temperature 0.7, top-k 50 and top-p 0.95.
    `liberal` has temperature 0.85 and top-k 2000. Null is `greedy`."""
    temperature: float | None = setting(
        None, Rule(lambda value: value == 0 or value >= 0.01, "must be 0, or at least 0.01"), _EVAL_GENERATES
    )
    """The sampling temperature. Null is the preset's."""
    top_k: int | None = setting(None, at_least(0), _EVAL_GENERATES)
    """Sample only among this many likeliest tokens; 0 is no limit. Null is the preset's."""
    top_p: float | None = setting(None, above(0), at_most(1), _EVAL_GENERATES)
    """The top-p of nucleus sampling. Null is the preset's."""
    passes: int | None = setting(None, at_least(1), at_most(4096), _EVAL_GENERATES)
    """How many replies are sampled for each row: the k of pass@k. Null is 1."""
    max_new_tokens: int | None = setting(None, at_least(1), _EVAL_GENERATES)
    """The most tokens in a reply. Null is `rollout.max_new_tokens`."""


@dataclass(frozen=True)
class EvalSetConfig(EvalSampling, SetConfig):
    pass


@dataclass(frozen=True)
class EvalConfig(EvalSampling):
    every: int = setting(50, at_least(0), basic=True)
    """Evaluate every this many steps. A run also evaluates before training and at the end; with 0, only then."""
    metric: str = setting(
        "reward",
        one_of("reward", "loss"),
        training_needs(lambda at: at.block.sets or not at.recipe.is_supervised, "eval.sets is empty"),
    )
    """`reward` samples replies and scores them. `loss`, for SFT and DPO, computes the loss on the replies in the
    held-out rows."""
    sets: dict[str, EvalSetConfig] = setting({}, basic=True)
    """The held-out sets, each under a name of your choice. A set inherits its columns and prompt settings from `data`,
    and its sampling from `eval`."""
