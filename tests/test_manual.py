"""Whatever the manual tells a user to type is accepted, and its generated parts are up to date."""

import re
import runpy
import shlex
import tomllib
from pathlib import Path

import pytest
import yaml

import rlcore
from rlcore.cli.commands import parse
from rlcore.commands.sweep.space import Space
from rlcore.config.compose import shipped_recipes
from rlcore.config.keys import entries_of, type_of
from rlcore.config.load import model_to_convert, recipe_for_model, recipe_to_evaluate, recipe_to_plan
from rlcore.config.verl.advice import row_of
from rlcore.monitor.diagnosis.watch import SIGNS
from rlcore.studio.draft import Draft
from tools import api_reference, key_reference

ROOT = Path(__file__).parents[1]
PAGES = {file.name: file.read_text() for file in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]}
BLOCKS = [
    (page, *block) for page, text in PAGES.items() for block in re.findall(r"^```(\S*)\n(.*?)^```", text, re.S | re.M)
]
MINE = {"model": {"path": "m"}, "data": {"path": "d"}}  # for a recipe or a run that the reader brings
COMMAND = re.compile(r"(?:^|^#\s+| -m |rlcore )rlcore (\w+ .*)|launch/(?:torchrun|ray)\.sh (\S+\.yaml.*)", re.M)


def commands():
    texts = [block for _, language, block in BLOCKS if not language]
    texts += [span for text in PAGES.values() for span in re.findall(r"(?<!`)`(rlcore \w+ [^`\n]+)`", text)]
    texts += [file.read_text() for file in ROOT.glob("configs/*.yaml")]
    found = [
        own or f"train {launched}" for text in texts for own, launched in COMMAND.findall(text.replace("\\\n#", ""))
    ]
    return sorted(set(found))


def without_placeholders(line):
    line = re.sub(r"\[[^]]*\](?= |$)", lambda found: found[0] if found.string[found.start() - 1] == "=" else "", line)
    return re.sub(r"<[\w ]+>", "x", line).replace("=...", "=x.jsonl")


def test_many_commands_are_found():
    assert len(commands()) > 60 and {"sweep", "doctor", "studio", "convert"} <= {line.split()[0] for line in commands()}


@pytest.mark.parametrize("line", commands())
def test_command(line):
    options = parse(shlex.split(without_placeholders(line), comments=True))
    overrides = getattr(options, "overrides", [])
    named = getattr(options, "recipe", None) or getattr(options, "target", "")
    assert named in shipped_recipes() or re.search(r"^$|[/.A-Z]", named), "no such shipped recipe"
    recipe = named if named in shipped_recipes() else MINE
    if "run.mode=train" in overrides and "runs/" in named:
        recipe = MINE | {"buffer": {"store": "groups.jsonl"}}
    if options.command == "sweep":
        space = Space.of(overrides)
        assert all(recipe_to_plan(recipe, space.overrides(each)) for each in space.choices(options.trials, 0))
    elif options.command == "eval":
        assert recipe_to_evaluate(recipe, overrides)
    elif options.command in ("verify", "convert"):
        assert (recipe_for_model if options.command == "verify" else model_to_convert)("m", overrides)
    else:
        assert recipe_to_plan(recipe, overrides)


def recipes():
    shown = [block for _, language, block in BLOCKS if language == "yaml"]
    return shown + [own for _, _, block in BLOCKS for own in re.findall(r"\.yaml <<EOF\n(.*?)EOF", block, re.S)]


@pytest.mark.parametrize("text", recipes(), ids=lambda text: text[:30])
def test_recipe(text, tmp_path):
    for _, _, block in (each for each in BLOCKS if text in PAGES[each[0]]):  # it may build on another of its page
        if name := re.match(r"# (\w+\.yaml)\n", block):
            (tmp_path / name[1]).write_text(block)
    (tmp_path / "shown.yaml").write_text(text)
    stated = yaml.safe_load(text)
    needed = [f"{block}.path=x" for block in MINE if not {"path", "sets"} & set(stated.get(block, ()))]
    assert recipe_to_plan(str(tmp_path / "shown.yaml"), needed)


@pytest.mark.parametrize("page", PAGES)
def test_python_compiles_and_each_named_key_exists(page):
    for code in (block for own, language, block in BLOCKS if (own, language) == (page, "python")):
        compile(code, page, "exec")
    text = re.sub(r"(?m)^(\|[^|]*)\|.*", r"\1", PAGES[page]) if page == "migrating.md" else PAGES[page]
    blocks = "|".join(entries_of())
    for key in re.findall(rf"`'?((?:{blocks})(?:\.[a-z_]+)+)[=`]", text):
        if not re.search(r"\.(jsonl?|yaml|pt|safetensors|sh)$", key) and not (page == "migrating.md" and row_of(key)):
            type_of(key)


def test_the_key_reference_is_up_to_date_and_every_key_has_a_meaning():
    assert PAGES["keys.md"] == key_reference.page(), "run `make docs`"
    draft = Draft(blocks=["data.sets.a", "eval.sets.a", "reward.parts.a"])
    assert [key for key, entry in draft.settings() if not entry.meaning] == []


def test_the_python_reference_is_up_to_date_and_has_every_public_name():
    assert PAGES["python.md"] == api_reference.page(), "run `make docs`"
    documented = set(re.findall(r"(?m)^##+ `?rlcore\.(\w+)`?$", PAGES["python.md"]))
    assert documented == set(dir(rlcore)) - {"__version__"}


def test_no_page_needs_sphinx_to_show_its_content():
    directives = {(page, language) for page, language, _ in BLOCKS if language.startswith("{")}
    assert directives == set()


def test_the_index_lists_every_page_once():
    sections = runpy.run_path(str(ROOT / "docs/conf.py"))["contents"](PAGES["index.md"])
    listed = [page for pages in sections.values() for page in pages]
    assert sorted(listed) == sorted(set(PAGES) - {"README.md", "index.md"})


def test_every_sign_is_explained():
    assert set(re.findall(r"(?m)^\| `(\w+)` \|[^|]*\|[^|]*\|$", PAGES["troubleshooting.md"])) == {"sign", *SIGNS}


def test_the_architecture_lists_the_layers_that_are_checked():
    contract = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["importlinter"]["contracts"][0]
    rows = re.findall(r"(?m)^\|[ \w]*\| ([^|]*) \|", PAGES["architecture.md"].partition("## Packages")[2])
    assert re.findall(r"`(\w+)`", " ".join(rows)) == re.findall(r"\w+", " ".join(contract["layers"]))
