import csv
import shlex
import subprocess

import psutil
import pytest
import yaml

from tests.support.runs import command, contacted_addresses, environment, read_jsonl
from tests.support.studio import field, once_drawn, pick, running_studio

playwright = pytest.importorskip("playwright.sync_api")
expect = playwright.expect
pytestmark = [pytest.mark.browser, pytest.mark.timeout(600)]
MARKUP = "<img src=x onerror=alert(1)> **bold** [a](b) :red[c]"
REWARD = """
import pathlib, time
pathlib.Path("imported").touch()
calls = 0

def lowercase(response):
    global calls
    calls += 1
    while calls > 3 + 32 and pathlib.Path("hold").exists():  # in the third step, after one evaluation
        time.sleep(0.1)
    return sum(map(str.islower, response)) / 12
"""


def build_recipe(page, model):
    result = page.locator(".st-key-result")

    def fill(key, text):
        """Without Enter, and without leaving the field."""
        page.get_by_label(key, exact=True).fill(text)
        expect(result).to_contain_text(f"{key.rpartition('.')[2]}: {text}")

    expect(result).to_contain_text("model.path is required")
    field(page, "model.path").fill(str(model))
    fill("data.path", "rows.csv")
    result.get_by_role("tab", name="Data").click()
    expect(result).to_contain_text("has no column 'prompt'")
    expect(result.get_by_text(f"{MARKUP} 0", exact=True)).to_be_visible()
    result.get_by_role("tab", name="Memory").click()
    expect(result).to_contain_text("of 71.0 usable GiB")
    result.get_by_role("tab", name="Recipe").click()
    fill("data.prompt_key", "question")
    fill("reward.name", "mine.py:lowercase")
    fill("train.steps", "0")
    expect(result).to_contain_text("train.steps=0 must be at least 1")
    for key, text in {"train.steps": "4", "train.prompts_per_step": "2"}.items():
        page.get_by_label(key, exact=True).fill(text)  # the next is typed while the page is still being drawn
    fill("rollout.max_new_tokens", "12")

    expect(page.get_by_label("critic.optim.lr")).to_have_count(0)
    pick(page, "algorithm.name", "ppo")
    once_drawn(page, page.get_by_label("critic.optim.lr"))
    pick(page, "algorithm.name", "grpo")
    expect(page.get_by_label("critic.optim.lr")).to_have_count(0)
    once_drawn(page, page.get_by_role("textbox", name="Add to eval.sets"))
    for name in ("spare", "test"):
        expect(page.get_by_role("textbox", name="Add to eval.sets")).to_have_value("")
        page.get_by_role("textbox", name="Add to eval.sets").fill(name)
        page.get_by_role("button", name="Add", exact=True).click()
        once_drawn(page, page.get_by_label(f"eval.sets.{name}.path"))
    page.get_by_role("button", name="Remove").first.click()
    once_drawn(page, result.get_by_text("eval.sets.test.path is required"))
    page.get_by_label("eval.sets.test.path").fill("rows.csv")
    expect(result).to_contain_text("The recipe is valid")

    page.get_by_text("Expert", exact=True).click()
    once_drawn(page, field(page, "model.dtype"))
    pick(page, "model.dtype", "float32")
    expect(result).to_contain_text("dtype: float32")
    result.get_by_label("Name").fill("my run")
    expect(result).to_contain_text("my run.yaml")
    with page.expect_download() as download:
        result.get_by_role("button", name="Download").click()
    return download.value, result.locator("code").last.inner_text()


def watch_run(page, folder, run):
    page.get_by_role("link", name="Runs").click()
    points = page.locator(".vega-embed").first.locator(".mark-symbol.role-mark path")
    expect(page.get_by_text("rollout/reward", exact=True).last).to_be_visible()
    expect(points).to_have_count(2)
    (folder / "hold").unlink()
    assert run.wait() == 0
    expect(points).to_have_count(4)

    page.get_by_role("tab", name="Doctor").click()
    expect(page.get_by_text("Replies are cut off, since step 1")).to_be_visible()
    page.get_by_role("tab", name="Samples").click()
    for sample in read_jsonl(folder / "runs/my run/samples/step_4.jsonl")[:8]:
        expect(page.locator("article pre").filter(has_text=sample["response"].strip()).first).to_be_attached()
        expect(page.get_by_text(f"Reward {sample['reward']:.4g}", exact=True).first).to_be_attached()
    expect(page.get_by_text(sample["prompt"], exact=True)).to_be_visible()
    assert MARKUP in sample["prompt"] and not page.get_by_test_id("stMain").locator("img, a[href='b']").count()


def test_a_recipe_is_built_trained_and_watched(tiny_model, tmp_path, page):
    with (tmp_path / "rows.csv").open("w", newline="") as file:
        csv.writer(file).writerows([["question"], *([f"{MARKUP} {number}"] for number in range(3))])
    (tmp_path / "mine.py").write_text(REWARD)
    with running_studio(tmp_path) as (port, link):
        requests = []
        page.on("request", lambda request: requests.append(request.url))
        page.goto(link)
        download, launch = build_recipe(page, tiny_model)
        download.save_as(tmp_path / download.suggested_filename)
        assert yaml.safe_load((tmp_path / "my run.yaml").read_text()) == {
            "model": {"path": str(tiny_model), "dtype": "float32"},
            "data": {"path": "rows.csv", "prompt_key": "question"},
            "reward": {"name": "mine.py:lowercase"},
            "rollout": {"max_new_tokens": 12},
            "train": {"steps": 4, "prompts_per_step": 2},
            "eval": {"sets": {"test": {"path": "rows.csv"}}},
        }

        (tmp_path / "code.yaml").write_text("defaults: [gsm8k]\ndata: {path: x, loader: 'mine.py:lowercase'}")
        page.get_by_text("Open an existing recipe").click()
        page.locator("input[type=file]").set_input_files(tmp_path / "code.yaml")
        expect(page.get_by_label("data.path", exact=True).first).to_have_value("x")
        once_drawn(page, page.get_by_label("data.path", exact=True))
        page.get_by_role("tab", name="Data").click()
        expect(page.get_by_text("the studio runs none of your code; `rlcore check` does")).to_be_visible()
        assert not (tmp_path / "imported").exists()

        (tmp_path / "hold").touch()
        words = command(*shlex.split(launch)[1:], "reward.concurrency=1", "reward.timeout=600", "launcher=torchrun")
        with subprocess.Popen(words, cwd=tmp_path, env=environment()) as run:
            try:
                watch_run(page, tmp_path, run)
            finally:
                run.kill()
        listening = {each.laddr.ip for each in psutil.net_connections() if each.laddr and each.laddr.port == port}
        assert listening == {"127.0.0.1"}
    assert [url for url in requests if f"://127.0.0.1:{port}/" not in url] == []
    assert contacted_addresses(tmp_path) <= {"loopback"}
