"""The Samples tab shows exactly what a run has written, and stays where the reader is."""

import json
import re
import shutil
import tarfile
from pathlib import Path
from urllib.parse import parse_qs, urlsplit

import numpy as np
import pytest

from rlcore.chat.format import ChatFormat
from tests.support.runs import read_jsonl
from tests.support.studio import choose

expect = pytest.importorskip("playwright.sync_api").expect
pytestmark = [pytest.mark.browser, pytest.mark.timeout(600)]
AWKWARD = [
    "  two spaces\tand a tab  \n\n\n    indented\n\n",
    "\n\nafter blank lines",
    "",
    " ",
    "<img src=x onerror=alert(1)></pre><b>bold</b> &amp; **stars** `code` $x^2$ :red[c] [a](b)\n# title",
    "a\r\nb\x00c\x1b[31m\u202ed\ud800 語😀<|end|>",
]


def sample(response, reward=1.0, group=0, **fields):
    ids = {"prompt_ids": [1, 2], "response_ids": [3], "finish_reason": "stop"}
    return {"group": group, "prompt": " the\tprompt\n", "response": response, "reward": reward, **ids, **fields}


def write_step(run, step, samples):
    (partial := run / "arriving").write_text("".join(json.dumps(each) + "\n" for each in samples))
    partial.replace(run / f"samples/step_{step}.jsonl")


def open_samples(page, studio, run, **choices):
    page.goto(studio.url("runs", run=run.name, tab="Samples", samples=run.name, **choices))
    expect(page.locator("article.prompt")).to_be_visible()


def replies(page):
    return page.locator("article:not(.prompt)")


def texts(locator):
    """Through JSON, which keeps half of a surrogate pair."""
    return json.loads(locator.evaluate_all("nodes => JSON.stringify(nodes.map(node => node.textContent))"))


def expect_choice(page, label, text):
    expect(page.get_by_role("combobox", name=label, exact=True)).to_have_value(text)


def address_of(page):
    query = parse_qs(urlsplit(page.url).query)
    return [query.get(name, [None])[0] for name in ("samples", "step", "group")]


def test_replies_are_exact(studio, page, add_run, ppo_run):
    write_step(run := add_run(ppo_run), 4, map(sample, AWKWARD))
    open_samples(page, studio, run)
    assert texts(page.locator("article pre")) == [" the\tprompt\n", *AWKWARD]
    assert not page.locator("article").locator("img, a, b, h1").count()
    # As drawn: no white space has collapsed, and no character is hidden.
    assert replies(page).first.locator("pre").inner_text() == AWKWARD[0]
    heights = [replies(page).nth(at).locator("pre").bounding_box()["height"] for at in range(3)]
    assert (heights[0] - heights[2]) / (heights[1] - heights[2]) == pytest.approx(5 / 2)  # 6, 3 and 1 lines
    escapes = page.locator(".escaped").evaluate_all("nodes => nodes.map(node => node.dataset.escape)")
    assert escapes == ["\\r", "\\x00", "\\x1b", "\\u202e", "\\ud800"]
    page.context.grant_permissions(["clipboard-read", "clipboard-write"])
    replies(page).first.get_by_role("button", name="Copy").click()
    assert page.evaluate("navigator.clipboard.readText()") == AWKWARD[0]


def test_long_replies_are_shown_to_their_end(studio, page, add_run, ppo_run):
    long = [(f"{filler * 500_000:.500000}the end") for filler in ("a line\r\n", "word ", "😀", "\n")]
    write_step(run := add_run(ppo_run), 4, map(sample, long))
    open_samples(page, studio, run)
    assert texts(replies(page).locator("pre")) == long
    # Text that is out of sight costs nothing until the reader comes to it.
    laid_out = "nodes => nodes.filter(node => node.checkVisibility({contentVisibilityAuto: true})).length"
    assert page.locator(".text").evaluate_all(laid_out) < page.locator(".text").count() / 10
    end_is_in_sight = """text => {
        const range = document.createRange(), last = document.createTreeWalker(text, NodeFilter.SHOW_TEXT).lastChild();
        range.setStart(last, last.length - 3), range.setEnd(last, last.length);
        const end = range.getBoundingClientRect(), body = text.closest(".body").getBoundingClientRect();
        return end.top >= body.top && end.bottom <= body.bottom && end.right <= body.right;
    }"""
    for card in replies(page).all():
        card.scroll_into_view_if_needed()
        assert not card.locator("pre").evaluate(end_is_in_sight)
        card.get_by_role("button", name="Go to end").click()
        page.wait_for_function(end_is_in_sight, arg=card.locator("pre").element_handle())
    replies(page).first.locator(".waiting").nth(50).scroll_into_view_if_needed()
    expect(replies(page).first.locator(".waiting").nth(50).locator(".escaped")).to_have_count(500)


def test_failed_rewards_are_marked_and_are_no_scores(studio, page, add_run, ppo_run):
    samples = [
        *(sample("a", None, failure="unavailable"), sample("b", 1), sample("c", None, failure="unavailable")),
        *(sample("d", 0, 1, failure="error"), sample("e", 0, 1, failure="timeout"), sample("f", 0, 1, failure="limit")),
        *(sample("g", -1, 2, failure="error"), sample("h", -1, 2), sample("i", 2, 2, finish_reason="length")),
        *(sample("j", 1, 3), sample("k", 1, 3)),
    ]
    write_step(run := add_run(ppo_run), 4, samples)
    open_samples(page, studio, run)
    expect(replies(page).locator(".title")).to_have_text(["Reward 1", *["Failed: a service was unavailable"] * 2])
    expect(page.locator("article.failed .facts")).to_contain_text(["left out of training"] * 2)
    page.get_by_role("combobox", name="Group").click()
    expect(page.get_by_role("option")).to_have_text(
        [
            "0: 2 of 3 failed, 1 scored 1",
            "1: 3 of 3 failed",
            "2: 1 of 3 failed, 2 scored -1 to 2",
            "3: every reward is 1",
        ]
    )
    page.get_by_role("option").nth(2).click()
    expect(replies(page).locator(".title")).to_have_text(["Reward 2", "Reward -1", "Failed with an error"])
    expect(replies(page).locator(".facts")).to_contain_text(["cut off", "sample 2", "it counts as the floor, -1"])


def test_samples_without_rewards_have_not_failed(studio, page, add_run, ppo_run):
    """As under distillation, where a workflow may still crash, or give a reward."""
    samples = [sample("a", None), sample("b", None), sample("c", None, 1, failure="error"), sample("d", None, 1)]
    write_step(run := add_run(ppo_run), 4, [*samples, sample("e", 1, 2), sample("f", None, 2)])
    open_samples(page, studio, run)
    expect(replies(page).locator(".title")).to_have_text(["Sample 1", "Sample 2"])
    page.get_by_role("combobox", name="Group").click()
    expect(page.get_by_role("option")).to_have_text(["0: 2 samples", "1: 1 of 2 failed", "2: 1 of 2 scored 1"])
    page.get_by_role("option").nth(1).click()
    expect(replies(page).locator(".title")).to_have_text(["Sample 2", "Failed with an error"])
    expect(page.locator("article.failed .facts")).to_have_text("sample 1 · 1 token")


def test_a_reader_keeps_their_place_in_a_live_run(studio, page, new_page, add_run, ppo_run, agent_run):
    def draw(step):
        write_step(run, step, [sample(f"{step}, {at}\n" * 200, group=10 * step + at) for at in (0, 1, 1)])

    def expect_shown(step, at, on=page):
        expect(replies(on).first).to_contain_text(f"{step}, {at}\n")
        expect_choice(on, "Run", "ppo"), expect_choice(on, "Step", str(step))

    run = add_run(ppo_run)
    draw(4)
    page.goto(studio.url("runs", tab="Samples"))
    expect_shown(4, 0)
    choose(page, "Group", "41")
    expect_shown(4, 1)
    (body := replies(page).first.locator(".body")).evaluate("body => body.scrollTo(0, 777)")
    draw(5), add_run(agent_run)
    expect(page.get_by_text("The newest step is 5")).to_be_visible()
    expect(page).to_have_url(re.compile("run=agent"))
    expect_shown(4, 1)
    assert body.evaluate("body => body.scrollTop") == 777 and address_of(page) == ["ppo", "4", "41"]

    (colleague := new_page()).goto(f"{page.url}&{urlsplit(studio.link).query}")
    expect_shown(4, 1, colleague)
    colleague.close()
    page.get_by_role("tab", name="Doctor").click()
    expect(replies(page)).to_have_count(0)
    page.get_by_role("tab", name="Samples").click()
    expect_shown(4, 1)

    page.get_by_text("Follow the run").click()
    expect_shown(5, 0)
    draw(6)
    expect_shown(6, 0)
    choose(page, "Group", "61")  # this ends the following
    draw(7)
    expect(page.get_by_text("The newest step is 7")).to_be_visible()
    expect_shown(6, 1)
    page.get_by_role("button", name="Go to the newest").click()
    expect_shown(7, 0)
    (run / "samples/step_7.jsonl").unlink()  # as a resume does
    expect(page.get_by_text("The step in the address has no samples")).to_be_visible()
    choose(page, "Run", "agent")
    expect(page.locator(".row.branch").first).to_be_visible()
    assert address_of(page) == ["agent", "3", None]


def test_following_goes_on_in_another_run_with_the_same_groups(studio, page, add_run, ppo_run):
    runs = add_run(ppo_run, "first"), add_run(ppo_run, "second")
    for reward, run in enumerate(runs):
        write_step(run, 4, [sample(run.name, reward)])
    page.goto(studio.url("runs", tab="Samples", samples="first", live=True))
    expect_choice(page, "Group", "0: every reward is 0")
    choose(page, "Run", "second")
    expect_choice(page, "Group", "0: every reward is 1")
    write_step(runs[1], 5, [sample("newer")])
    expect(replies(page).locator("pre")).to_have_text(["newer"])
    assert address_of(page) == ["second", None, None]


def test_one_step_back_leaves_the_tab(studio, page, add_run, ppo_run):
    """Opening it also writes its run and its step to the address."""
    add_run(ppo_run)
    page.goto(studio.url("runs", tab="Doctor"))
    expect(page).to_have_url(re.compile("run=ppo"))
    page.get_by_role("tab", name="Samples").click()
    expect(page).to_have_url(re.compile("step=3"))
    expect(replies(page)).to_have_count(4)
    assert sorted(texts(replies(page).locator("pre"))) == sorted(
        each["response"] for each in read_jsonl(ppo_run / "samples/step_3.jsonl")[:4]
    )
    page.go_back()
    expect(page.get_by_role("tab", name="Doctor")).to_have_attribute("aria-selected", "true")


def test_the_first_samples_appear_by_themselves_and_damage_is_named(studio, page, add_run, ppo_run):
    shutil.rmtree((run := add_run(ppo_run)) / "samples")
    page.goto(studio.url("runs", tab="Samples"))
    expect(page.get_by_text("This run has no samples yet")).to_be_visible()
    (run / "samples").mkdir()
    write_step(run, 1, [sample("whole"), sample("damaged", branches=[{"pieces": 1}])])
    expect(replies(page).locator("pre")).to_have_text(["whole"])
    expect(page.get_by_text("step_1.jsonl are damaged")).to_be_visible()


def test_an_episode_that_is_left_out_has_no_trained_tokens(studio, page, add_run, ppo_run):
    pieces = [{"text": "a", "tokens": 1, "turn": 0}, {"text": "b", "tokens": 1, "turn": 1}]
    episode = {
        "branches": [{"leaves": 0, "shared_tokens": 2, "shared_end": "", "pieces": pieces}],
        "response_ids": [3, 4],
    }
    samples = [sample("ab", 2, turn_rewards=[0.5, 0], **episode), sample("ab", None, failure="unavailable", **episode)]
    write_step(run := add_run(ppo_run), 4, samples)
    open_samples(page, studio, run)
    scored, left_out = (texts(card.locator(".label")) for card in replies(page).all())
    assert scored == ["Turn 0, trained\n1 token\nreward 0.5", "Turn 1, trained\n1 token\nreward 0"]
    assert left_out == ["Turn 0, not trained\n1 token", "Turn 1, not trained\n1 token"]
    expect(replies(page).locator(".facts")).to_contain_text(["2 of 2 tokens trained", "0 of 2 tokens trained"])
    expect(page.locator(".failed .trained")).to_have_count(0)


CONTRAST = """nodes => Math.min(...nodes.map(node => {
    const paint = document.createElement("canvas").getContext("2d"), layers = [];
    for (let at = node; at; at = at.parentElement ?? at.getRootNode().host) layers.unshift(getComputedStyle(at));
    const lightness = colours => {
        for (paint.fillStyle of colours) paint.fillRect(0, 0, 1, 1);
        const [r, g, b] = Array.from(paint.getImageData(0, 0, 1, 1).data, c => ((c / 255 + 0.055) / 1.055) ** 2.4);
        return 0.2126 * r + 0.7152 * g + 0.0722 * b + 0.05;
    };
    const ratio = lightness(layers.map(style => style.backgroundColor)) / lightness([layers.at(-1).color]);
    return Math.max(ratio, 1 / ratio);
}))"""


@pytest.mark.parametrize("theme", ["light", "dark"])
def test_an_episode_is_shown_as_its_turns_and_branches(studio, new_page, add_run, agent_run, tiny_model, theme):
    open_samples(page := new_page(color_scheme=theme), studio, run := add_run(agent_run), step=2)
    first = read_jsonl(run / "samples/step_2.jsonl")[0]
    card = replies(page).filter(has_text="sample 1 ·")
    card.scroll_into_view_if_needed()
    expect(card.locator(".facts")).to_contain_text("4 turns in")
    ids, mask, decode = (
        np.array(first["response_ids"]),
        np.array(first["response_mask"], bool),
        ChatFormat(tiny_model).decode,
    )
    turns = np.split(ids[mask], np.cumsum(first["turn_lengths"])[:-1])
    assert texts(card.locator(".trained pre")) == list(map(decode, turns))
    assert "".join(texts(card.locator(".context pre"))) == decode(ids[~mask])
    expect(card.locator(".trained .label")).to_contain_text([f"Turn {turn}, trained" for turn in range(4)])
    expect(card.locator(".origin")).to_contain_text(
        ["follows the prompt", "leaves the prompt after", "leaves branch 1"]
    )
    colour_of = "row => getComputedStyle(row).backgroundColor"
    assert card.locator(".trained").first.evaluate(colour_of) != card.locator(".context").first.evaluate(colour_of)
    text_colour = card.locator(".text").first.evaluate("text => getComputedStyle(text).color")
    assert (int(re.search(r"\d+", text_colour)[0]) > 128) == (theme == "dark")
    assert card.locator(".text, .label, .origin, .facts, .title").evaluate_all(CONTRAST) >= 4.5


@pytest.mark.parametrize(("archive", "name"), [("format-1", "ppo"), ("format-2-failures", "run")])
def test_older_run_folders_are_shown_whole(studio, page, add_run, tmp_path, archive, name):
    with tarfile.open(Path(__file__).parents[1] / f"frozen/{archive}.tar.xz") as frozen:
        frozen.extractall(tmp_path, filter="data")
    samples = read_jsonl((run := add_run(tmp_path / archive / name)) / "samples/step_1.jsonl")
    number = next(each["group"] for each in samples if each["reward"] is None)  # SFT's in format 1; else it has failed
    group = [each for each in samples if each["group"] == number]
    open_samples(page, studio, run, step=1, group=number)
    assert sorted(texts(replies(page).locator("pre"))) == sorted(each["response"] for each in group)
    failed = sum(each["reward"] is None for each in group) if "failures" in archive else 0
    expect(page.locator("article.failed")).to_have_count(failed)
