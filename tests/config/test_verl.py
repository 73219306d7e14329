"""verl's keys get their counterparts, and the script that docs/migrating.md ports agrees with those answers."""

import json
import re
import shlex

import pytest

from rlcore.cli.main import main
from rlcore.commands.sweep.space import Space
from rlcore.config.compose import compose_values
from rlcore.config.keys import all_keys, as_typed, type_of, value_of, walk
from rlcore.config.load import checked_value, load_recipe, unchecked_recipe
from rlcore.config.structure import defaults_of
from rlcore.config.verl.advice import full_name, overrides_for, row_of
from rlcore.config.verl.table import ROWS
from rlcore.core.errors import UserError
from rlcore.engines.vllm.settings import check_arguments
from tools import verl_reference
from tools.shapes import SHAPES

PAGE = verl_reference.PAGE.read_text()
ACTOR = "actor_rollout_ref.actor"


def message(*overrides, recipe="quickstart"):
    with pytest.raises(UserError) as error:
        load_recipe(recipe, overrides)
    return str(error.value)


def rows_under(heading):
    section = PAGE.partition(f"# {heading}\n")[2].partition("\n#")[0]
    return [[re.findall("`(.*?)`", cell) for cell in row.split("|")] for row in re.findall(r"(?m)^\| (`.*)", section)]


def test_each_counterpart_is_a_real_key_and_each_value_is_valid():
    for row in ROWS:
        assert row.keys or row.note.endswith("."), row.names
        for key in [*row.keys.split(), *re.findall(r"`(\w+\.[\w.]+)[`=]", row.note)]:
            type_of(key)
            if key.startswith("rollout.vllm."):
                check_arguments({key.removeprefix("rollout.vllm."): 1})
        for override in " ".join(row.values.values()).split():
            recipe = unchecked_recipe(compose_values("quickstart", [override]))
            (own,) = (each for each in walk(recipe) if each.key == override.partition("=")[0])
            checked_value(own.key, own.value, own.entry)


def test_no_row_is_hidden_by_another():
    assert [
        name for row in ROWS for name in row.names.split() if row_of(full_name(name).replace("*", "x")) != row
    ] == []


@pytest.mark.parametrize(
    ("overrides", "answer"),
    [
        ("actor_rollout_ref.rollout.n=5", "actor_rollout_ref.rollout.n: use algorithm.group_size=5."),
        ("rollout.n=5", "use algorithm.group_size=5."),
        ("+data.apply_chat_template_kwargs.enable_thinking=False", "use data.chat_template_args."),
        ("++data.filter_overlong_prompts=True", "use data.drop_overlong=true."),
        ("data.train_files='a.parquet'", "use data.path=a.parquet."),
        ("data.train_files=[a,b]", "use data.path or data.sets.NAME.path."),
        (f"{ACTOR}.ppo_mini_batch_size=32", "use train.minibatches. That is a count"),
        (f"{ACTOR}.ppo_mini_batch_size=32 data.train_batch_size=512", "use train.minibatches=16."),
        (f"{ACTOR}.ppo_mini_batch_size=0 data.train_batch_size=many", "use train.minibatches. "),
        (f"{ACTOR}.ppo_max_token_len_per_gpu=1000 {ACTOR}.megatron.context_parallel_size=4", "microbatch=4000."),
        (f"{ACTOR}.loss_agg_mode=seq-mean-token-mean", "use algorithm.aggregation=sequence."),
        ("algorithm.kl_ctrl.kl_coef=0.1 algorithm.use_kl_in_reward=False", "kl_coef: leave it out"),
        (f"{ACTOR}.kl_loss_coef=0.1 {ACTOR}.use_kl_loss=False", "kl_loss_coef: leave it out"),
        (f"{ACTOR}.kl_loss_coef=0.1 algorithm.use_kl_in_reward=False", "use algorithm.kl_coef=0.1."),
        ("actor_rollout_ref.model.lora_adapter_path=a", "use model.path. Name the adapter's folder"),
        ("actor_rollout_ref.rollout.n=null", "leave it out"),
        ("trainer.max_actor_ckpt_to_keep=null", "use checkpoint.keep=null."),
        ("trainer.test_freq=-1", "use eval.every=0."),
        ("trainer.critic_warmup=10", "use critic.warmup_steps=9."),
        ("actor_rollout_ref.rollout.top_k=-1", "leave it out"),
        ("algorithm.adv_estimator=remax", "nothing for the value remax; see algorithm.name or algorithm.advantage."),
        ("+reward.reward_kwargs.overlong_buffer_cfg.len=4096", "use algorithm.overlong_tokens=4096."),
        ("critic={model: {path: m}}", "critic.model.path: use critic.path=m."),
        ("data.image_key=images", "no counterpart. rlcore trains on text only."),
        ("actor_rollout_ref.brand.new=1", "no counterpart. It is not among the keys of verl"),
    ],
)
def test_an_override(overrides, answer):
    assert answer in message(*re.split(r" (?=\S+=)", overrides))


def test_a_file_and_the_overrides_are_answered_together(tmp_path):
    (tmp_path / "verl.yaml").write_text("""
defaults: [ppo_trainer, _self_]
data: {prompt_key: question, train_batch_size: 64, max_response_length: "${oc.env:LENGTH}"}
actor_rollout_ref: {ref: {a: 1, b: 2, c: 3, d: 4, e: 5}}
""")
    lines = message(f"{ACTOR}.ppo_mini_batch_size=16", "train.steps=2", recipe=str(tmp_path / "verl.yaml")).split(
        "\n  "
    )
    assert [line.partition(". ")[0] for line in lines] == [
        "8 keys are verl's, not rlcore's (docs/migrating.md ports a whole script):",
        "data.train_batch_size: use train.prompts_per_step=64.",
        "data.max_response_length: use rollout.max_new_tokens.",
        "actor_rollout_ref.ref.a and 4 similar keys: no counterpart",
        f"{ACTOR}.ppo_mini_batch_size: use train.minibatches=4",
    ]


def test_a_file_among_the_defaults_and_a_sweep(tmp_path):
    (tmp_path / "base.yaml").write_text("trainer: {save_freq: 7}")
    (tmp_path / "mine.yaml").write_text("defaults: [quickstart, base]")
    assert "use checkpoint.every=7." in message(recipe=str(tmp_path / "mine.yaml"))
    with pytest.raises(UserError, match=r"use optim.lr=1e-6,1e-5"):
        Space.of([f"{ACTOR}.optim.lr=1e-6,1e-5"])


@pytest.mark.parametrize(
    ("key", "advice"),
    [
        ("trainer.steps", "did you mean train.steps?"),
        ("rollout.temprature", "did you mean rollout.temperature?"),
        ("lr", "did you mean optim.lr?"),
        ("optim.learning_rate", "did you mean optim.lr?"),
        ("eval.path", "did you mean eval.sets.NAME.path,"),
        ("zzz.yyy.xxx", "the top level of a recipe has model, parallel,"),
        ("optim.zzz", "optim has lr, betas,"),
        ("data.zzz.yyy", "docs/keys.md lists the keys of data,"),
        ("zzzzzzzzzzzzzzzzzzzz.path", "did you mean "),
    ],
)
def test_another_unknown_key_gets_a_short_answer(key, advice):
    assert advice in message(f"{key}=1") and len(message(f"{key}=1")) < 250


def test_a_command_that_names_its_recipe_as_verl_does(capsys):
    with pytest.raises(SystemExit):
        main(["train", "--config-path=config", "--config-name=ppo_megatron_trainer.yaml", "trainer.nnodes=1"])
    assert "leave out --config-path and --config-name" in capsys.readouterr().err
    assert message("data.path=a", recipe="model.path=m").startswith("name a recipe before model.path=")


def test_a_misspelled_recipe_file(tmp_path):
    (tmp_path / "mine.yaml").touch()
    assert message(recipe=str(tmp_path / "mine.yml")).endswith(f"no such file; did you mean {tmp_path}/mine.yaml?")
    assert message(recipe="quickstart.yaml").endswith("no such file; did you mean quickstart?")


def test_the_pages_tables_and_its_message_are_up_to_date(capsys):
    assert verl_reference.page() == PAGE, "run `make docs`"
    command, _, shown = re.search(r"```console\n\$ rlcore (.*?)```", PAGE.replace("\\\n", ""), re.S)[1].partition("\n")
    assert main(shlex.split(command)) == 2 and capsys.readouterr().err == shown


def test_the_page_gives_rlcores_real_defaults():
    rows = rows_under("Defaults that change results")
    assert len(rows) > 10 and {key for (key,), *_ in rows} <= set(all_keys())
    for (key,), (default, *_), *_ in rows:
        assert as_typed(value_of(defaults_of("grpo"), key)).removesuffix(".0") == default, key


@pytest.fixture
def ported(tmp_path):
    (tmp_path / "from_verl.yaml").write_text(re.search(r"```yaml\n(# from_verl.yaml.*?)```", PAGE, re.S)[1])
    return str(tmp_path / "from_verl.yaml")


def test_the_ported_recipe_holds_what_the_messages_advise(ported):
    rows, recipe = rows_under("Setting by setting"), load_recipe(ported)
    script = {full_name(key): value for theirs, *_ in rows for key, value in (each.split("=") for each in theirs)}
    assert message(*map("=".join, script.items())).startswith("41 keys are verl's")
    advised = " ".join(filter(None, (overrides_for(key, script) for key in script))).split()
    shown = [override for _, ours, *_ in rows for override in ours if "=" in override]
    assert set(advised) - set(shown) == {  # the page says why it departs from these
        "algorithm.kl_estimator=k3",
        "train.max_tokens_per_microbatch=24576",
        "rollout.vllm.gpu_memory_utilization=0.6",
    }
    assert set(shown) <= set(advised) and load_recipe(ported, shown) == recipe


def test_the_ported_recipe_fits_the_scripts_gpus(ported, tmp_path, capsys):
    (tmp_path / "config.json").write_text(json.dumps(SHAPES["qwen3_8b"]))
    assert main(["plan", ported, f"model.path={tmp_path}", "--devices=8", "--memory=80", "--show=1"]) == 0
    assert re.search(r"(?m)^ *recipe .* yes *$", capsys.readouterr().out)
