"""The browser tests share one studio, one Chromium and two real runs. Each test gets a browser profile of its own."""

import shutil
from contextlib import ExitStack

import pytest

from tests.support.runs import rlcore
from tests.support.studio import Studio, chromium, running_studio

# Four turns on three branches: the chat goes on, a copy of it takes another way, and a helper has its own history.
BRANCHING_AGENT = """
async def agent(episode):
    await episode.generate(max_new_tokens=6)
    other = episode.branch()
    other.add_message("user", "try another way")
    await other.generate(max_new_tokens=6)
    helper = episode.branch(messages=[{"role": "user", "content": "take notes"}])
    await helper.generate(max_new_tokens=6)
    episode.add_message("user", "go on")
    return sum(map(str.islower, (await episode.generate(max_new_tokens=6)).text)) / 6
"""


@pytest.fixture(scope="session")
def ppo_run(tmp_path_factory, tiny_recipe):
    """A finished run of three steps, evaluated at steps 0, 2 and 3. Tests share it, and so must not change it."""
    return _trained(tiny_recipe, tmp_path_factory.mktemp("real") / "ppo", "algorithm.name=ppo", "eval.every=2")


@pytest.fixture(scope="session")
def agent_run(tmp_path_factory, tiny_recipe):
    """Likewise, with GRPO on `BRANCHING_AGENT`, evaluated at steps 0 and 3."""
    folder = tmp_path_factory.mktemp("real")
    (folder / "agent.py").write_text(BRANCHING_AGENT)
    workflow = f"workflow.name={folder}/agent.py:agent", "workflow.max_tokens=256", "reward.name=null"
    return _trained(tiny_recipe, folder / "agent", *workflow)


def _trained(recipe, run, *overrides):
    rlcore("train", recipe, *overrides, "launcher=torchrun", f"run.dir={run}")
    return run


@pytest.fixture(scope="session")
def shared_studio(tmp_path_factory):
    folder = tmp_path_factory.mktemp("studio")
    with running_studio(folder) as (port, link):
        yield Studio(folder, port, link)


@pytest.fixture
def studio(shared_studio):
    """Its folder of runs is empty at the start of each test."""
    shutil.rmtree(shared_studio.runs, ignore_errors=True)
    shared_studio.runs.mkdir()
    return shared_studio


@pytest.fixture
def add_run(studio):
    """`add_run(ppo_run)` or `add_run(ppo_run, "name")` gives the studio a copy, which the test may change."""

    def add(run, name=None):
        copy = shutil.copytree(run, studio.folder / "arriving")
        (copy / "run.json").touch()  # it is the newest
        return copy.rename(studio.runs / (name or run.name))

    return add


@pytest.fixture(scope="session")
def browser():
    pytest.importorskip("playwright.sync_api")
    with chromium() as browser:
        yield browser


@pytest.fixture
def new_page(browser):
    """Each page has its own cookies, as another user's has. `new_page(color_scheme="dark")` sets the system's theme."""
    with ExitStack() as cleanup:

        def new(**options):
            page = browser.new_page(**{"viewport": {"width": 1400, "height": 1000}} | options)
            cleanup.callback(page.close)
            page.set_default_timeout(60_000)
            return page

        yield new


@pytest.fixture
def page(new_page):
    return new_page()
