import functools
import re

import pytest
from omegaconf import OmegaConf

from rlcore.algorithms.checks import checked_algorithm
from rlcore.config.compose import SHIPPED, compose_values, shipped_recipes
from rlcore.config.keys import leaves, value_of
from rlcore.config.load import load_recipe, to_yaml
from rlcore.core.errors import UserError

MINIMAL = "model: {path: m}\ndata: {path: d}\n"


@pytest.fixture
def from_file(tmp_path):
    def load(content, *overrides, name="recipe.yaml"):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return load_recipe(str(tmp_path / name), overrides)

    return load


def required_by(name):
    return ["data.path=rows.jsonl", *["reward.model.path=m"] * (name == "reward_model")]


@functools.cache
def composed(name):
    return compose_values(name, required_by(name))


@pytest.mark.parametrize("name", shipped_recipes())
def test_shipped_recipe_loads(name):
    assert "policy" in checked_algorithm(load_recipe(name, required_by(name))).roles


def test_two_paths_make_a_recipe(from_file):
    recipe = from_file(MINIMAL)
    assert (recipe.algorithm.group_size, recipe.optim.lr, recipe.reward.name) == (8, 1e-6, "math")


@pytest.mark.parametrize("preset", shipped_recipes("experiment"))
def test_a_preset_goes_with_every_shipped_recipe(preset):
    stated = dict(leaves(OmegaConf.to_container(OmegaConf.load(SHIPPED / f"experiment/{preset}.yaml"))))
    for name in shipped_recipes():
        recipe = load_recipe(composed(name), [f"experiment={preset}"])
        assert checked_algorithm(recipe) and {key: value_of(recipe, key) for key in stated} == stated


def test_presets_apply_in_order_and_a_users_own_comes_first(from_file, tmp_path):
    (tmp_path / "experiment").mkdir()
    (tmp_path / "experiment/lora.yaml").write_text("model: {lora: {rank: 4}}\noptim: {lr: 0.5}")
    overrides = ["optim.lr=1", "experiment=lora", "+experiment=smoke", "train.minibatches=2"]
    recipe = from_file(MINIMAL + "train: {epochs: 3}", *overrides)
    assert (recipe.model.lora.rank, recipe.optim.lr, recipe.train.minibatches) == (4, 0.5, 2)
    assert (recipe.train.steps, recipe.train.epochs) == (2, None)
    assert from_file("defaults: [gsm8k_ppo, {experiment: smoke}]", "data.path=d").train.steps == 2
    with pytest.raises(UserError, match="did you mean smoke"):
        from_file(MINIMAL, "experiment=smok")


@pytest.mark.parametrize(
    "text", ["a=b, c", r"Put it in \boxed{}.", "${HOME}", r"\${x}", "no", "007", "[x]", "'é' #1", ""]
)
def test_text_stays_as_typed_and_survives_saving(from_file, text):
    recipe = load_recipe("quickstart", [f"data.system_prompt={text}"])
    assert recipe.data.system_prompt == text
    assert from_file(to_yaml(recipe)) == recipe


@pytest.mark.parametrize("number", ["1e-6", "1.0e-6", "0.000001", "1E-6"])
def test_numbers_in_any_spelling(from_file, number):
    assert from_file(f"{MINIMAL}optim: {{lr: {number}}}").optim.lr == 1e-6
    assert load_recipe("quickstart", [f"optim.lr={number}"]).optim.lr == 1e-6


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("train.step=3", "unknown key train.step; did you mean train.steps?"),
        ("trian.steps=3", "did you mean train.steps?"),
        ("train.lr=3", "did you mean optim.lr?"),
        ("train.steps.x=3", "train.steps is a single setting"),
        ("train.steps=many", "train.steps='many' must be a whole number"),
        ("train.steps=2.5", "must be a whole number"),
        ("train.steps=true", "must be a whole number"),
        ("train.steps=0", "train.steps=0 must be at least 1"),
        ("train.recompute=2", "must be true or false"),
        ("train.seed=null", "train.seed=null must be a whole number"),
        ("optim.clip_grad=0", "must be above 0, or null"),
        ("optim.clip_grad=-1", "must be above 0, or null"),
        ("optim.clip_grad=nan", "must be a finite number"),
        ("optim.betas=[0.9]", "must hold two numbers"),
        ("optim.betas=[0.9,1]", "must be below 1"),
        ("optim.schedule=cos", "must be one of: constant, linear, cosine"),
        ("rollout.stop=END", "must be a list"),
        ("rollout.temperature=0", "must be above 0"),
        ("train.minibatches=9", "exceeds train.prompts_per_step=8"),
        ("parallel.sequence_parallel=true", "needs parallel.tp above 1"),
        ("parallel.stage_layers=[1,2]", "one number per stage"),
        ("rollout.max_staleness=2", "needs rollout.placement=separate"),
        ("parallel.vpp=2", "needs parallel.pp above 1"),
        ("parallel={ep: 4, tp: 2, dp: 3}", "make parallel.dp a multiple of 2"),
        ("model.lora.targets=[]", "names no layer"),
        ("model=smollm2_135", "did you mean smollm2_135m?"),
        ("eval.sets.more.prompt_key=q", "eval.sets.more.path is required"),
        ("rollout.top_p=0.9", "needs rollout.top_k"),
        ("rollout.top_k=1", "leaves the model no choice"),
        ("rollout.top_k=1025", "at most 1024"),
        ("rollout.min_p=0.1", "only by top_k and top_p"),
        ("reward=exact", "such as reward.name"),
        ("train.steps", "write key=value"),
    ],
)
def test_bad_override(override, message):
    with pytest.raises(UserError, match=re.escape(message)):
        load_recipe("quickstart", [override])


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "model.path is required"),
        (MINIMAL + "optim: {lr_: 1}", "did you mean optim.lr?"),
        (MINIMAL + "optim:\n\tlr: 1", "line 4: not valid YAML: it has a tab; indent with spaces"),
        (MINIMAL + "optim:\n\xa0\xa0lr: 1", "line 4: it has a no-break space"),
        (MINIMAL + "optim:\n  lr:\xa01\n  eps: 1", "line 4: it has a no-break space"),
        (MINIMAL + "model: {path: n}", "duplicate key model"),
        ("model: {path: m}\ndata: {path: d, system_prompt: no}", "must be text; put it in quotes"),
        ("model: {path: m}\ndata: {path: d, system_prompt: '${price}'}", "data.system_prompt"),
        ("- a\n- b", "must hold keys and values"),
        ("defaults: [quickstrat]", "did you mean quickstart?"),
        ("defaults: quickstart", "yaml: defaults must be a list"),
        ("model.path: m", "in a file, nest it: model: {path: ...}"),
        ('model: {path: m}\ndata: {path: d, system_prompt: "In \\boxed{}"}', "single quotes"),
        (MINIMAL.encode("utf-16"), "not UTF-8"),
        pytest.param("#" * 2**20 + "\n", "larger than 1 MiB", id="large"),
    ],
)
def test_bad_file(from_file, content, message):
    with pytest.raises(UserError, match=re.escape(message)):
        from_file(content)


@pytest.mark.parametrize("value", ["'é 5\xa0km'", "é 5\xa0km", "|-\n    é 5\xa0km"])
def test_a_value_or_a_comment_may_hold_a_no_break_space(from_file, value):
    recipe = from_file(f"model: {{path: m}}  # é\xa0b\ndata:\n  path: d\n  system_prompt: {value}\n")
    assert recipe.data.system_prompt == "é 5\xa0km"


@pytest.mark.parametrize("sets", ["{}", "{heldout: null}"])
def test_a_file_can_drop_inherited_evaluation_sets(from_file, sets):
    assert from_file(f"defaults: [quickstart]\neval: {{sets: {sets}}}").eval.sets == {}


@pytest.mark.parametrize(
    ("text", "value"),
    [("####", "####"), ("a #b", "a #b"), ("A: x", "A: x"), ("no", "no"), ("007", "007"), ("1e-3", 1e-3), ("[1]", [1])],
)
def test_reward_arguments(text, value):
    assert load_recipe("quickstart", [f"reward.args.tag={text}"]).reward.args == {"tag": value}


def test_unknown_recipe():
    with pytest.raises(UserError, match="did you mean quickstart"):
        load_recipe("quikstart")


def test_a_file_as_windows_saves_it(from_file):
    assert from_file(MINIMAL.replace("\n", "\r\n").encode("utf-8-sig"), name="my recipe.YML") == from_file(MINIMAL)


@pytest.mark.parametrize("name", ["mine.yaml", "quickstart.yaml"])
def test_building_on_a_shipped_recipe(from_file, name):
    recipe = from_file("defaults: [quickstart]\ntrain: {steps: 3}", "model=smollm2_360m", name=name)
    assert (recipe.train.steps, recipe.train.prompts_per_step) == (3, 8)
    assert recipe.model.path == "HuggingFaceTB/SmolLM2-360M-Instruct"


def test_evaluation_sets_inherit_the_data_block_and_can_be_removed():
    recipe = load_recipe("gsm8k", ["data.path=a", "eval.sets.test.path=b", "eval.sets.test.answer_key=c"])
    assert (recipe.eval.sets["test"].prompt_key, recipe.eval.sets["test"].answer_key) == ("question", "c")
    assert load_recipe("quickstart", ["eval.sets={}"]).eval.sets == {}
