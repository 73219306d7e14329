"""What the builder makes of a draft, without a browser."""

import shlex
from pathlib import Path

import pytest
import yaml

from rlcore.config.compose import Upload, shipped_recipes
from rlcore.config.keys import is_within
from rlcore.config.load import load_recipe, to_yaml
from rlcore.core import user_code
from rlcore.core.errors import UserError
from rlcore.studio.draft import Draft
from rlcore.studio.lookups import registry_of
from rlcore.studio.review import Review, launch_command


@pytest.fixture(autouse=True)
def as_in_the_studio(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    Path("m").mkdir()
    Path("m/config.json").write_text("{}")
    Path("d").write_text(
        '{"prompt": "a", "question": "a", "answer": "1", "response": "b", "chosen": "b", "rejected": "c"}'
    )
    monkeypatch.setattr(user_code, "_refusal", "the studio runs none of your code")


def review_of(*typed, draft=None):
    draft = draft or Draft({"model.path": "m", "data.path": "d"})
    for each in typed:
        key, equals, text = each.partition("=")
        draft.type_in(key, text) if equals else draft.add(*key.rsplit(".", 1))
    return Review.of(draft)


def loaded(review, folder):
    (folder / "downloaded.yaml").write_text(review.yaml)
    return load_recipe(str(folder / "downloaded.yaml"))


@pytest.mark.parametrize("name", shipped_recipes())
def test_a_shipped_recipe_comes_back_unchanged_and_a_saved_one_as_short(name, tmp_path):
    required = ["data.path=d", *["reward.model.path=m"] * (name == "reward_model")]
    review, expected = review_of(*required, draft=Draft.of(name)), load_recipe(name, required)
    assert review.left_out == {} and all(key.startswith("eval.sets.") for key in review.errors)  # files of their own
    assert loaded(review, tmp_path) == expected
    (tmp_path / "saved.yaml").write_text(to_yaml(expected))
    assert yaml.safe_load(review_of(draft=Draft.of(str(tmp_path / "saved.yaml"))).yaml) == yaml.safe_load(review.yaml)


def test_only_what_differs_from_the_algorithms_defaults_is_written():
    review = review_of("algorithm.name=ppo", "algorithm.group_size=1", "algorithm.whiten=false", "optim.lr=1e-6")
    assert yaml.safe_load(review.yaml) == {
        **{"model": {"path": "m"}, "data": {"path": "d"}},
        "algorithm": {"name": "ppo", "whiten": False},
    }


@pytest.mark.parametrize(
    ("key", "switch"),
    [
        ("critic.optim.lr", "algorithm.name=ppo"),
        ("data.chosen_key", "algorithm.name=dpo"),
        ("model.lora.alpha", "model.lora.rank=8"),
        ("algorithm.kl_in", "algorithm.kl_coef=0.1"),
        ("algorithm.args", "algorithm.loss=mine.py:f"),
        ("workflow.max_turns", "workflow.name=calculator"),
        ("buffer.reuse_cooldown", "buffer.priority=linear_decay"),
        ("rollout.max_staleness", "rollout.placement=separate"),
        ("reward.model.placement", "reward.model.path=r"),
        ("sft.lr", "sft.steps=2"),
        ("log.wandb.mode", "log.wandb.project=p"),
        ("eval.every", "eval.sets.test"),
    ],
)
def test_a_field_appears_when_it_applies(key, switch):
    assert is_within(key, review_of().hidden) and not is_within(switch.partition("=")[0], review_of().hidden)
    assert not is_within(key, review_of(switch).hidden)


def test_a_value_that_no_longer_applies_is_left_out_and_comes_back():
    draft = Draft({"model.path": "m", "data.path": "d"})
    review = review_of("algorithm.kl_in=reward", "algorithm.kl_target=1", "algorithm.kl_horizon=999", draft=draft)
    assert not review.errors and len(review.left_out) == 3 and "algorithm" not in review.yaml
    assert review_of("algorithm.kl_coef=0.1", draft=draft).recipe.algorithm.kl_horizon == 999


@pytest.mark.parametrize(
    ("typed", "message"),
    [
        ("optim.lr=1e-", "must be a finite number"),
        ("optim.betas=[0.9,", "write a list as"),
        ("train.steps=0", "must be at least 1"),
        ("train.steps=${x", "is unfinished or not valid"),
        ("data.system_prompt=Solve ${x}$", "no reference, write \\${"),
        ("run.dir=${oc.env:NOT_SET_ANYWHERE}/a", "'NOT_SET_ANYWHERE' not found"),
        ("train.steps=${train.steps}", "cannot be followed"),
        ("reward.args=${reward}", "cannot be followed"),
        ("train.minibatches=99", "exceeds train.prompts_per_step"),
        ("algorithm.group_size=1", "must be at least 2"),
        ("algorithm.advantage=grp", "did you mean grpo?"),
        ("reward.name=exakt", "did you mean exact?"),
        ("reward.parts.acuracy", "did you mean accuracy?"),
        ("eval.sets.test", "eval.sets.test.path is required"),
        ("model.path=", "model.path is required"),
        ("data.system_prompt=???", "stands for a value that is missing"),
    ],
)
def test_a_slip_is_named_at_its_field(typed, message):
    ((key, error),) = review_of(typed).errors.items()
    assert message in error and is_within(key, [typed.partition("=")[0]])


@pytest.mark.parametrize(
    "text",
    ["???", "[???]", "${", "['${a']", "9" * 5000, "9" * 400, "!!set {a}", "{[a]: b}", "{null: 1}", "*a", "\0", " "],
)
def test_no_text_in_any_kind_of_field_raises(text):
    draft = Draft({"model.path": "m", "data.path": "d"})
    kinds = {(str(entry.hint), entry.declared.names): key for key, entry in draft.settings()}
    review = review_of(*(f"{key}={text}" for key in kinds.values()), draft=draft)
    assert review.errors and yaml.safe_load(review.yaml) and all(draft.text(key) == text for key in kinds.values())


def test_every_field_shows_a_text_that_means_its_value():
    draft = Draft.of(
        Upload("saved.yaml", to_yaml(load_recipe("quickstart", [r"rollout.stop=['${a}', 'no']"])).encode())
    )
    values = dict(draft.values)
    for key in values:
        draft.type_in(key, draft.text(key))
    assert draft.values == values


def test_a_slip_does_not_drop_the_values_that_depend_on_it():
    typed = "algorithm.name=ppp", "critic.optim.lr=3e-5", "algorithm.group_size=8"
    assert yaml.safe_load(review_of(*typed).yaml)["critic"] == {"optim": {"lr": 3e-5}}
    assert "group_size: 8" in review_of(*typed).yaml


def test_a_value_that_a_file_leaves_open_is_asked_for():
    draft = Draft.of("reward_model")
    assert review_of(draft=draft).errors["reward.model.path"] == "reward.model.path is required"
    assert draft.text("reward.model.path") == ""


@pytest.mark.parametrize(("name", "hardware"), [("gpus_64", (64, 80)), ("gpu_24gb", (1, 24)), ("gsm8k", (None, 80))])
def test_the_gpus_come_from_the_recipes_comment(name, hardware):
    comment = Draft.of(name).plan_comment("a.yaml")
    for recipe in (name, Upload("a.yaml", f"defaults: [{name}]".encode()), Upload("a.yaml", comment.encode())):
        assert (Draft.of(recipe).gpus, Draft.of(recipe).gpu_gib) == hardware


def test_planning_waits_for_no_rows_but_for_every_other_value():
    review = review_of("data.path=", "eval.sets.a", "parallel.pp=2", "reward.name=gone.py:f")
    assert len(review.errors) == 3 and review.recipe_to_plan().parallel.pp == 2
    for typed in ("parallel.pp=two", "model.path=", "parallel.vpp=2"):
        with pytest.raises(UserError, match=typed.partition("=")[0]):
            review_of(typed).recipe_to_plan()


def test_sets_are_added_and_removed():
    draft = Draft({"model.path": "m", "data.path": "d"})
    typed = ["data.prompt_key=q", "eval.sets.a", "eval.sets.a.path=x", "eval.sets.a.prompt_key=prompt", "eval.sets.ab"]
    review_of(*typed, "eval.sets.ab.path=y", "eval.sets.ab.prompt_key=q", draft=draft)
    assert yaml.safe_load(Review.of(draft).yaml)["eval"]["sets"] == {
        "a": {"path": "x", "prompt_key": "prompt"},
        "ab": {"path": "y"},
    }
    draft.remove("eval.sets.a")
    assert list(Review.of(draft).recipe.eval.sets) == ["ab"]
    for name in ("ab", "a.b", ""):
        with pytest.raises(UserError):
            draft.add("eval.sets", name)


@pytest.mark.parametrize("text", [r"In \boxed{}: $x and {y}", "no", "007", "1e-6", "a: b\n  #c", "null ", "é'\""])
def test_text_stays_text(text, tmp_path):
    review = review_of(f"data.system_prompt={text}", "reward.name=mine.py:f")
    assert loaded(review, tmp_path).data.system_prompt == text
    assert Draft.of(str(tmp_path / "downloaded.yaml")).values["data.system_prompt"] == text


def test_a_backslash_makes_a_reference_literal(tmp_path):
    review = review_of(r"data.system_prompt=\${x} for ${model.path}", r"rollout.stop=['\${y}']")
    recipe = loaded(review, tmp_path)
    assert (recipe.data.system_prompt, recipe.rollout.stop) == ("${x} for m", ["${y}"]) and review.recipe == recipe


def test_opening_runs_no_code_and_writes_out_no_secret(tmp_path, monkeypatch):
    (code := tmp_path / "mine.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')\ndef f(): ...")
    monkeypatch.setenv("SECRET", "hunter2")
    monkeypatch.setattr(user_code, "_refusal", None)
    values = {
        "model": {"path": "m", "families": {"x": f"{code}:f"}},
        "data": {"path": "${oc.env:SECRET}", "loader": f"{code}:f"},
        "algorithm": {"name": "ppo", "advantage": f"{code}:f", "loss": f"{code}:f", "args": {"a": 1}},
        **{block: {"name": f"{code}:f"} for block in ("reward", "workflow")},
        **{"buffer": {"priority": f"{code}:f"}, "log": {"custom": [f"{code}:f"]}},
    }
    (tmp_path / "recipe.yaml").write_text(yaml.safe_dump(values))
    review = review_of(draft=Draft.of(str(tmp_path / "recipe.yaml")))
    assert not review.errors and yaml.safe_load(review.yaml) == values and not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    "text",
    [
        "algorithm: {name: '${oc.env:UNSET,ppo}', group_size: 8}",
        "algorithm: {kl_coef: '${oc.env:UNSET,0.1}', kl_in: reward}",
        "algorithm: {name: ppo}\noptim: {lr: 1e-6}\ncritic: {optim: {lr: '${optim.lr}'}}",
        "algorithm: {name: ppo}\noptim: {lr: 1e-6, warmup_steps: 2}\ncritic: {optim: '${optim}'}",
        "eval: {sets: {a: {path: '${data.path}', max_rows: 1}, b: '${.a}'}}",
        "reward: {name: 'mine.py:f', args: {a: ['${oc.env:HOME}', '${..b}'], b: 1}}",
    ],
)
def test_a_file_with_references_means_the_same_afterwards(text, tmp_path):
    (file := tmp_path / "mine.yaml").write_text(f"model: {{path: m}}\ndata: {{path: d}}\n{text}")
    review = review_of(draft=Draft.of(str(file)))
    assert "${" in review.yaml and loaded(review, tmp_path) == load_recipe(str(file))


def test_a_value_out_of_range_never_reaches_the_previews():
    review = review_of("eval.sets.a", "eval.sets.a.path=x", "eval.preset=greedyy", "data.max_rows=-1")
    assert "must be at least 1" in review.errors["data.max_rows"] and review.recipe.data.max_rows is None


def test_the_launch_command_is_quoted():
    recipe = review_of("launcher=torchrun", "parallel.pp=2").recipe
    words = shlex.split(launch_command(recipe, "-a b.yaml", Path("my runs; $(x)")))
    assert words[3] == "--nproc-per-node=2" and words[-2:] == ["./-a b.yaml", "run.dir=my runs; $(x)/-a b"]


def test_choices_come_from_the_registries():
    assert "gsm8k_strict" in registry_of("eval.sets.a.reward.parts.b.name") and "math" in registry_of("reward.name")
    assert "calculator" in registry_of("data.sets.a.workflow.name") and registry_of("log.wandb.name") == []


def test_the_teachers_fields_show_once_something_learns_from_one():
    mix = "data.path=", "data.sets.a", "data.sets.a.path=d"
    assert {"teacher.path", "data.sets.a.teacher.path"} <= review_of(*mix).hidden
    review = review_of(*mix, "algorithm.teacher_coef=1")
    assert not {"teacher.path", "data.sets.a.teacher.path"} & review.hidden and set(review.errors) == {"teacher.path"}
    review = review_of(*mix, "algorithm.teacher_coef=1", "data.sets.a.teacher.path=m")
    assert not review.errors and "teacher.path" in review.hidden
    assert yaml.safe_load(review.yaml)["data"]["sets"]["a"]["teacher"] == {"path": "m"}
