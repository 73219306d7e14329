"""The recipe builder, as a user meets it: nothing that is typed gets lost, and each mistake shows at its field."""

import json
import re
from pathlib import Path

import pytest
import yaml

from tests.support.studio import field, once_drawn, pick
from tools.shapes import SHAPES

expect = pytest.importorskip("playwright.sync_api").expect
pytestmark = [pytest.mark.browser, pytest.mark.timeout(600)]
VALID = "model: {path: qwen}\ndata: {path: rows.jsonl}\n"


class Builder:
    def __init__(self, page, folder):
        self.page, self.folder, self.result = page, folder, page.locator(".st-key-result")

    def __getitem__(self, key):
        return field(self.page, key)

    def open(self, text, name="opened.yaml"):
        (self.folder / name).write_text(text)
        self.open_path(name)
        once_drawn(self.page, self.page.get_by_text(f"Opened {name}"))

    def open_path(self, name):
        self["Or a file's path"].fill(name)
        self["Or a file's path"].press("Enter")

    def tab(self, name):
        self.result.get_by_role("tab", name=name).click()

    def says(self, text):
        expect(self.result).to_contain_text(text)

    def error(self, key):
        return self.page.locator(f".st-key-note-error-{key.replace('.', '-')}")

    def download(self):
        with self.page.expect_download() as download:
            self.result.get_by_role("button", name="Download").click()
        return download.value.suggested_filename, yaml.safe_load(Path(download.value.path()).read_text())


@pytest.fixture
def builder(studio, page):
    (studio.folder / "qwen").mkdir(exist_ok=True)
    (studio.folder / "qwen/config.json").write_text(json.dumps(SHAPES["qwen3_8b"]))
    (studio.folder / "rows.jsonl").write_text('{"prompt": "1 + 1", "answer": "2"}\n')
    page.goto(studio.link)
    page.get_by_text("Open an existing recipe").click()
    yield Builder(page, studio.folder)
    expect(page.get_by_test_id("stException")).to_have_count(0)


def test_memory_shows_this_layout_on_the_recipes_gpus_and_keeps_the_users(builder, page):
    gpus = page.get_by_role("spinbutton", name="GPUs", exact=True)
    page.get_by_role("button", name="Shipped recipes").click()
    page.get_by_role("menuitem", name="gpus_8", exact=True).click()
    builder["parallel.pp"].fill("1")
    builder["model.path"].fill("qwen")
    builder.says("path: qwen")
    builder.tab("Memory")
    builder.says("93.5 of 71.0 usable GiB")
    builder.says("This layout does not fit.")
    expect(gpus).to_have_value("8")
    expect(builder.error("data.path")).to_have_text("data.path is required")

    page.get_by_role("button", name="Use the best layout").click()
    builder.says("This layout fits.")
    expect(builder["parallel.tp"]).to_have_value("2")
    for key, text in {"parallel.tp": "8", "parallel.pp": "4", "parallel.dp": ""}.items():
        builder[key].fill(text)
    builder.says("needs 32 GPU(s), and there are 8")
    once_drawn(page, builder.result.get_by_text("This layout cannot run on 8 GPU(s)"))
    expect(builder.result).not_to_contain_text(re.compile("usable GiB|This layout fits"))

    builder.open("model: {path: qwen}\nparallel: {tp: 2, pp: 3}")
    builder.says("usable GiB")
    expect(gpus).to_have_attribute("placeholder", "6")
    gpus.fill("8")
    gpus.press("Enter")
    builder.says("It uses only 6 of the 8 GPUs.")
    page.get_by_role("spinbutton", name="GiB of each").fill("2")
    page.keyboard.press("Enter")
    builder.says("No other layout fits either")
    builder.tab("Recipe")
    builder.says("# rlcore plan mine.yaml --devices 8 --memory 2")
    page.get_by_role("link", name="Runs").click()
    expect(builder.result).to_have_count(0)
    page.get_by_role("link", name="Recipe builder").click()
    builder.tab("Memory")
    expect(gpus).to_have_value("8")
    expect(builder["parallel.pp"]).to_have_value("3")


def test_download_holds_what_was_typed_into_any_kind_of_field(builder, page):
    """Each click comes while the cursor is still in the field."""
    prompt = "Be brief: é </script>\n  \\boxed{}"
    builder["data.system_prompt"].fill(prompt)
    assert builder.download() == ("mine.yaml", {"data": {"system_prompt": prompt}})
    builder["train.steps"].fill("7")
    assert builder.download()[1]["train"] == {"steps": 7}
    builder["reward.name"].fill("exact")
    assert builder.download()[1]["reward"] == {"name": "exact"}
    builder["Name"].fill("my run")
    assert builder.download()[0] == "my run.yaml"

    downloads = []
    page.on("download", lambda download: downloads.append(download))
    for key, text in {"model.path": "qwen", "algorithm.name": "rloo", "workflow.name": "math"}.items():
        builder[key].fill(text)
        builder[key].press("Tab")
        builder.says(f"{key.rpartition('.')[2]}: {text}")
    page.get_by_role("link", name="Runs").click()
    expect(builder.result).to_have_count(0)
    page.get_by_role("link", name="Recipe builder").click()
    expect(builder["data.system_prompt"]).to_have_value(prompt)
    assert downloads == []


def test_an_edit_that_a_click_on_another_page_ends_is_kept(builder, page):
    builder["data.system_prompt"].fill(prompt := "Answer in \\boxed{}")
    # Both at once, as a busy server gets them.
    page.get_by_role("link", name="Runs").evaluate("link => (document.activeElement.blur(), link.click())")
    once_drawn(page, page.get_by_text("There is no run yet"))
    page.get_by_role("link", name="Recipe builder").click()
    builder.says(f"system_prompt: {prompt}")
    expect(builder["data.system_prompt"]).to_have_value(prompt)


def test_a_mistake_shows_at_its_field(builder, page):
    (builder.folder / "mine.py").write_text("open('imported', 'w')\ndef score(response): ...")
    builder.open(VALID + "eval: {sets: {test: {path: rows.jsonl}}}\nreward: {name: 'mine.py:score'}")
    builder.says("The recipe is valid.")
    mistakes = {
        "model.path": ("./no-model", "is not a folder"),
        "eval.sets.test.path": ("no-test.jsonl", "no-test.jsonl"),
        "data.answer_key": ("result", "has no column 'result'"),
        "reward.name": ("no-reward.py:score", "there is no file no-reward.py"),
        "train.steps": ("???", "stands for a value that is missing"),
    }
    for key, (text, _) in mistakes.items():
        builder[key].fill(text)
    for key, (_, message) in mistakes.items():
        expect(builder.error(key)).to_contain_text(message)
    builder["data.path"].fill("no-rows.jsonl")
    expect(builder.error("data.path")).to_contain_text("no-rows.jsonl")
    expect(builder.result).not_to_contain_text("The recipe is valid.")
    assert not (builder.folder / "imported").exists()


def test_opening_reads_the_file_again_and_messages_name_it(builder, page):
    builder.open(VALID + "train: {steps: 5}")
    builder["train.steps"].fill("6")
    builder.says("steps: 6")
    (builder.folder / "opened.yaml").write_text(VALID + "train: {steps: 7}")
    builder["Or a file's path"].press("Enter")
    builder.says("steps: 7")
    expect(builder["train.steps"]).to_have_value("7")

    for content, outcome in {b"a: [": "theirs.yaml, line ", b"train: {steps: 8}": "Opened theirs.yaml"}.items():
        upload = {"name": "theirs.yaml", "mimeType": "text/plain", "buffer": content}
        page.locator("input[type=file]").set_input_files(upload)
        once_drawn(page, page.get_by_text(re.compile(f"^{outcome}")))
    builder.says("steps: 8")


def test_a_reference_survives_an_edit(builder):
    builder.open(VALID + "run: {dir: '${oc.env:HOME}/runs/a'}\nlog: {wandb: {project: p, tags: ['${data.path}']}}")
    builder["run.dir"].press("End")
    builder["run.dir"].press_sequentially("b")
    builder["log.wandb.tags"].fill('["${data.path}", "new"]')
    builder["train.steps"].fill("${oc.env:UNSET,3}")
    _, recipe = builder.download()
    assert recipe["run"] == {"dir": "${oc.env:HOME}/runs/ab"} and recipe["train"] == {"steps": "${oc.env:UNSET,3}"}
    assert recipe["log"]["wandb"]["tags"] == ["${data.path}", "new"]
    builder.says("The recipe is valid.")


def test_the_beginners_view_keeps_an_edited_field_and_shows_one_that_a_message_names(builder, page):
    builder.open(VALID + "parallel: {pp: 2}\nrollout: {top_p: 0.5, top_k: 20}")
    builder["parallel.pp"].fill("")
    expect(builder.result).not_to_contain_text("pp: 2")
    once_drawn(page, builder["parallel.pp"])
    page.keyboard.type("4")
    builder.says("pp: 4")

    expect(builder["rollout.placement"]).to_have_count(0)
    builder.open(VALID + "rollout: {max_staleness: 1}", "stale.yaml")
    expect(builder.error("rollout.max_staleness")).to_contain_text("rollout.placement=separate")
    pick(page, "rollout.placement", "separate")
    builder.says("The recipe is valid.")


def test_the_cursor_stays_in_a_field_while_others_appear_above_it(builder, page):
    builder["algorithm.name"].fill("dpo")
    once_drawn(page, builder["data.chosen_key"])
    expect(builder["algorithm.name"]).to_be_focused()
    builder["algorithm.name"].fill("distill")
    builder["train.steps"].press_sequentially("1234", delay=150)
    expect(builder.error("teacher.path")).to_contain_text("teacher.path is required")
    builder.says("steps: 1234")
    expect(builder["train.steps"]).to_be_focused()
