import json
import os
import re
import shutil
import subprocess
import sys
import time
from pathlib import Path

import pytest

from rlcore.run.folder import RunFolder
from tests.commands.test_stored_formats import unpacked
from tests.support.runs import command, environment, read_jsonl, write_jsonl
from tests.support.studio import choose
from tools.studio_speed import write_run

expect = pytest.importorskip("playwright.sync_api").expect
REFRESH_SECONDS = pytest.importorskip("rlcore.studio.widgets", exc_type=ModuleNotFoundError).REFRESH_SECONDS
pytestmark = [pytest.mark.browser, pytest.mark.timeout(600)]
MARKUP = "<img src=x> **b** & \"c\" 'd', e"
# In its second step, the run is killed as by the kernel: once, and without a chance to say so.
KILLER = """
import json, os, pathlib, signal

def reward(response):
    here = pathlib.Path(__file__).parent
    if (here / "runs/killed/checkpoints/step_1").exists() and not (here / "done").exists():
        (here / "done").touch()
        os.kill(json.loads((here / "runs/killed/.lock").read_text())["pid"], signal.SIGKILL)
    return len(set(response)) / 12
"""


def tick(page, name):
    return page.get_by_role("checkbox", name=name, exact=True)


def row(page, name):
    return page.get_by_role("row").filter(has=tick(page, name))


def chart(page, number=0):
    return page.locator(".vega-embed").nth(number)


def lines(page, number=0):
    return chart(page, number).locator(".mark-line.role-mark path")


def legend(page):
    """Each run's colour."""
    entries = "all => all.map(each => [each.childNodes[1].data, getComputedStyle(each.firstChild).borderTopColor])"
    return dict(page.locator(".legend span").evaluate_all(entries))


def told(page, number, share):
    """What hovering tells, that far along a chart's steps."""
    spans, tip = chart(page, number).locator(".mark-rect.role-mark").last, page.locator("#vg-tooltip-element.visible")
    page.mouse.move(0, 0)
    expect(tip).to_have_count(0)
    spans.scroll_into_view_if_needed()
    box = spans.bounding_box()
    page.mouse.move(box["x"] + 1 + share * (box["width"] - 2), box["y"] + 20)
    expect(tip).to_be_visible()
    return dict(zip(tip.locator(".key").all_inner_texts(), tip.locator(".value").all_inner_texts(), strict=True))


def test_the_view_survives_and_can_be_sent(studio, page, new_page, add_run, ppo_run, agent_run):
    def assert_is_the_view(page, runs):
        expect(page.locator(".legend span")).to_contain_text(runs)
        expect(page.get_by_test_id("stMultiSelect")).to_contain_text("critic/loss")
        expect(page.locator(".vega-embed")).to_have_count(2)
        expect(page.get_by_role("combobox", name="Smoothing")).to_have_value("5 steps")
        expect(page.get_by_label("From step")).to_have_value("2")

    live = add_run(ppo_run)
    add_run(agent_run)
    page.goto(studio.url("runs", metric="actor/entropy"))
    tick(page, "agent").uncheck()
    expect(page.locator(".legend span")).to_have_text(["ppo"])
    choose(page, "Metrics", "critic/loss")
    page.keyboard.press("Escape")
    choose(page, "Smoothing", "5 steps")
    page.get_by_label("From step").fill("2")
    page.keyboard.press("Enter")
    expect(page).to_have_url(re.compile("from=2"))  # else it could share an entry of the history with the next click
    assert_is_the_view(page, ["ppo"])

    page.get_by_role("tab", name="Doctor").click()
    expect(page.get_by_text("ppo: finished, at step 3 of 3")).to_be_visible()
    page.go_back()
    assert_is_the_view(page, ["ppo"])
    page.get_by_role("link", name="Recipe builder").click()
    expect(page.locator(".legend")).to_have_count(0)
    page.get_by_role("link", name="Runs").click()
    assert_is_the_view(page, ["ppo"])

    with (live / "metrics.jsonl").open("a") as file:
        file.write(json.dumps({"step": 4, "actor/entropy": 1.0, "a/new_metric": 1}) + "\n")
    add_run(agent_run, MARKUP)
    expect(row(page, "ppo")).to_contain_text("4 of 3")
    assert_is_the_view(page, ["ppo", MARKUP])
    assert told(page, 0, 1) == {"step": "4", "ppo": told(page, 0, 1)["ppo"], MARKUP: "no value"}
    assert not page.locator("img[src=x]").count()
    page.get_by_text("Show runs that start").click()
    expect(page).to_have_url(re.compile("follow=False"))
    add_run(ppo_run, "later")
    expect(tick(page, "later")).not_to_be_checked()

    colleague, view = new_page(color_scheme="dark"), page.url
    assert "token" not in view and colleague.goto(view).status == 403
    colleague.goto(f"{view}&{studio.link.partition('?')[2]}")
    assert_is_the_view(colleague, ["ppo", MARKUP])
    assert colleague.url == view and legend(colleague) == legend(page)
    brightness = "app => Math.max(...getComputedStyle(app).backgroundColor.match(/\\d+/g).slice(0, 3))"
    light, dark = (each.get_by_test_id("stApp").evaluate(brightness) for each in (page, colleague))
    assert light > 200 and dark < 50
    page.reload()
    assert_is_the_view(page, ["ppo", MARKUP])


def test_a_browser_that_is_slow_to_draw_loses_no_choice(studio, page, add_run, ppo_run):
    """The page renews itself before the browser has loaded its fields."""
    add_run(ppo_run)
    held, renewals = [], []
    page.route(re.compile(r"/(Multiselect|Selectbox)\.[^/]*js$"), lambda route: held.append(route))
    page.on("websocket", lambda socket: socket.on("framesent", lambda frame: renewals.append(frame)))
    page.goto(studio.url("runs", metric="critic/loss", smoothing=5))
    expect(chart(page)).to_be_visible()

    renewals.clear()
    while len(renewals) < 3:  # the table and the curves each ask for their own
        page.wait_for_timeout(100)
    assert held
    page.route(re.compile(r"\.js$"), lambda route: route.continue_())
    for route in held:
        route.continue_()
    expect(page.get_by_role("combobox", name="Smoothing")).to_have_value("5 steps")
    expect(page.get_by_test_id("stMultiSelect")).to_contain_text("critic/loss")


def test_a_late_browser_makes_no_choice_for_the_user(studio, page, add_run, ppo_run):
    """The first step changes the usual metrics, while the browser still reports the field from before."""

    def connect(browser):
        server = browser.connect_to_server()
        server.on_message(lambda message: held.append((browser, message)) if is_late else browser.send(message))

    rows, held, is_late = read_jsonl(file := add_run(ppo_run) / "metrics.jsonl"), [], False
    write_jsonl(file, rows[:1])
    page.route_web_socket(re.compile("stream"), connect)
    page.goto(studio.url("runs"))
    expect(page.get_by_test_id("stMultiSelect")).to_contain_text("eval/heldout/reward")
    is_late = True
    write_jsonl(file, rows)
    while sum(b"rollout/reward" in message and b"Metrics" in message for _, message in held) < 2:
        page.wait_for_timeout(100)
    page.wait_for_timeout(1000 * REFRESH_SECONDS)
    while held:
        browser, message = held.pop(0)
        browser.send(message)
    is_late = False
    expect(page.locator(".vega-embed")).to_have_count(4)
    assert "metric=" not in page.url


def test_hovering_lists_runs_of_any_name_in_the_legends_order(studio, page, add_run, ppo_run):
    """Each line gets its colour by its position."""
    names = [add_run(ppo_run, name).name for name in ("10", "step", "title", "2", "größe \\ 'a'")]
    page.goto(studio.url("runs", run=names, metric="rollout/reward"))
    expect(lines(page)).to_have_count(len(names))
    told(page, 0, 1)
    assert page.locator("#vg-tooltip-element .key").all_inner_texts() == ["step", *names]


def test_the_table_and_the_recipes(studio, page, add_run, ppo_run, agent_run, tmp_path):
    add_run(unpacked("format-1", tmp_path) / "ppo", "old")
    add_run(unpacked("format-2", tmp_path) / "async", "old-async")
    for run in (ppo_run, agent_run):
        add_run(run)
    distilled = add_run(agent_run, "distilled")
    write_jsonl(distilled / "metrics.jsonl", [{"step": 1, "actor/loss": 9.0, "actor/teacher_kl": 0.125}])
    (add_run(ppo_run, "damaged") / "run.json").write_text("{")
    page.goto(studio.url("runs", run=["ppo", "agent", "gone"], tab="Recipes"))

    last = read_jsonl(ppo_run / "metrics.jsonl")[-1]
    scores = [f"{last['rollout/reward']:.4g}", "", f"{last['eval/heldout/reward']:.4g}"]
    expect(row(page, "ppo").get_by_role("cell")).to_contain_text(["ppo", "finished", "ppo", "3 of 3", *scores])
    for name, text in {
        "distilled": "0.125",
        "old": "finished",
        "old-async": "stopped",
        "damaged": "unreadable",
    }.items():
        expect(row(page, name)).to_contain_text(text)
    expect(page.get_by_text(re.compile("runs that are not in .*: gone"))).to_be_visible()
    differences = page.locator(".differences tr")
    expect(differences.filter(has_text="algorithm.name").locator("td")).to_have_text(["ppo", "grpo"])
    assert not differences.filter(has_text="optim.lr").count()

    page.get_by_role("button", name="Run", exact=True).click()
    names = ["agent", "damaged", "distilled", "old", "old-async", "ppo"]
    expect(page.locator("tbody label")).to_have_text(names)
    for name in ("old", "old-async", "distilled", "damaged"):  # each before the last one has been answered
        tick(page, name).click()
    expect(differences.first.locator("th")).to_have_count(1 + 6)
    page.get_by_role("tab", name="Curves").click()
    expect(page.get_by_test_id("stMultiSelect")).to_contain_text("actor/teacher_kl")
    expect(lines(page)).to_have_count(5)
    page.get_by_role("textbox", name="Filter").fill("old stop")
    page.keyboard.press("Enter")
    expect(page.locator("tbody label")).to_have_text(["old-async"])


def test_a_dozen_long_runs(studio, page, ppo_run):
    names = [f"quickstart-20270101-0612{number:02}-a1b2c{number:x}" for number in range(12)]
    for number, name in enumerate(names):
        write_run(run := studio.runs / name, 5_000, number, other_metrics=0)
        (run / "recipe.yaml").write_text((ppo_run / "recipe.yaml").read_text().replace("lr: 0.001", f"lr: {number}.5"))
    rows = read_jsonl(file := studio.runs / names[0] / "metrics.jsonl")
    rows[2_500]["rollout/reward"], rows[3_777]["rollout/reward"] = 77, None
    write_jsonl(file, rows)
    page.goto(studio.url("runs", run=names, metric=["rollout/reward", "eval/heldout/reward"]))

    expect(lines(page)).to_have_count(12 + 1)  # the gap cuts one in two
    expect(page.locator(".legend span")).to_have_text([f"{name}optim.lr={at}.5" for at, name in enumerate(names)])
    colours, strokes = legend(page), "all => all.map(each => getComputedStyle(each).stroke)"
    assert len(set(colours.values())) == 12 and set(lines(page).evaluate_all(strokes)) == set(colours.values())
    expect(chart(page).locator(".role-axis-label text").get_by_text("80", exact=True)).to_be_visible()  # the spike
    values = {name: read_jsonl(studio.runs / name / "metrics.jsonl")[2_500]["rollout/reward"] for name in names}
    assert told(page, 0, 0.5) == {"step": "2,501"} | {name: f"{value:.5g}" for name, value in values.items()}
    assert page.locator("#vg-tooltip-element .key").last.evaluate("key => key.scrollWidth <= key.clientWidth")

    expect(chart(page, 1).locator(".mark-area.role-mark path")).to_have_count(12)
    value, low, high = (rows[-1][f"eval/heldout/reward{end}"] for end in ("", "_low", "_high"))
    assert told(page, 1, 1)[names[0]] == f"{value:.5g} ({low:.3g} to {high:.3g})"

    tick(page, names[0]).uncheck()
    expect(lines(page)).to_have_count(11)
    assert legend(page) == {name: colours[name] for name in names[1:]}
    assert lines(page).evaluate_all(strokes) == [colours[name] for name in names[1:]]
    tick(page, names[0]).check()
    expect(lines(page)).to_have_count(13)
    assert legend(page) == colours
    page.get_by_role("tab", name="Recipes").click()
    expect(page.locator(".differences tr").nth(1)).to_have_text(f"{names[1]}1.5")


def test_a_killed_run_is_resumed_by_the_command_on_the_page(studio, page, tiny_recipe):
    (studio.folder / "killer.py").write_text(KILLER)
    settings = "reward.name=killer.py:reward", "run.dir=runs/killed", "checkpoint.every=1", "eval.sets={}"
    words = command("train", tiny_recipe, *settings, "launcher=torchrun")
    assert subprocess.run(words, cwd=studio.folder, env=environment()).returncode == -9
    page.goto(studio.url("runs"))
    expect(row(page, "killed")).to_contain_text("died")
    expect(page.get_by_text("killed: died after step 1")).to_be_visible()
    expect(page.get_by_text("Its newest checkpoint is of step 1.")).to_be_visible()

    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    with subprocess.Popen(["sh", "-c", page.locator("code").inner_text()], env=environment() | {"PATH": path}) as run:
        expect(row(page, "killed")).to_contain_text(re.compile("finished.*3 of 3"), timeout=400_000)
    assert run.returncode == 0
    expect(page.locator("code")).to_have_count(0)


def test_runs_that_never_reached_their_first_step(studio, page, ppo_run):
    for name in ("elsewhere", "refused"):
        (studio.runs / name).mkdir()
        RunFolder(studio.runs / name).mark(finished_at=None)
        shutil.copy(ppo_run / "recipe.yaml", studio.runs / name)
    failure = {"step": 0, "sign": "error", "message": f"no memory {MARKUP}"}
    (studio.runs / "refused/run.json").write_text(json.dumps({"format": 3, "finished_at": None, "failure": failure}))
    (lock := studio.runs / "elsewhere/.lock").write_text(json.dumps({"pid": 12, "host": "node7"}))
    os.utime(lock, (time.time() + 600,) * 2)  # its heartbeat, for as long as this test may take
    page.goto(studio.url("runs"))
    expect(row(page, "elsewhere")).to_contain_text("starting")
    expect(row(page, "refused")).to_contain_text("failed before its first step")
    expect(page.get_by_text(failure["message"], exact=True)).to_be_visible()
    expect(page.locator("code")).to_have_count(1)

    page.evaluate("window.toggles = 0; document.addEventListener('toggle', () => window.toggles++, true)")
    os.utime(lock, (time.time() - 61,) * 2)
    expect(row(page, "elsewhere")).to_contain_text("died before its first step")
    expect(page.get_by_text("process 12 on node7 is gone")).to_be_visible()
    expect(page.get_by_text(f"rlcore train {lock.parent}/recipe.yaml run.dir={lock.parent}")).to_be_visible()
    page.wait_for_timeout(1000 * REFRESH_SECONDS)
    assert page.evaluate("window.toggles") == 0  # the box of commands has stayed open
