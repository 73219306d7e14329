import re

import pytest

expect = pytest.importorskip("playwright.sync_api").expect
pytestmark = [pytest.mark.browser, pytest.mark.timeout(600)]


def test_the_view_survives(studio, page, add_run, ppo_run, agent_run):
    add_run(ppo_run), add_run(agent_run)
    page.goto(studio.url("runs", tab="Doctor"))
    expect(page.get_by_role("tab", name="Doctor")).to_have_attribute("aria-selected", "true")
    page.get_by_role("tab", name="Samples").click()
    expect(page).to_have_url(re.compile(r"/runs\?tab=Samples$"))
    page.go_back()
    expect(page.get_by_role("tab", name="Doctor")).to_have_attribute("aria-selected", "true")
    page.get_by_role("link", name="Recipe builder").click()
    expect(page.get_by_text("model.path is required")).to_be_visible()
    page.get_by_role("link", name="Runs").click()
    expect(page.get_by_role("tab", name="Doctor")).to_have_attribute("aria-selected", "true")
    expect(page).to_have_url(re.compile(r"/runs\?tab=Doctor$"))
