import re
import shutil

import pytest

from tests.support.runs import assert_same_run, rlcore, train_in_pool


@pytest.fixture(scope="module")
def traced_run(tiny_recipe, tiny_model, tmp_path_factory):
    """Two ranks on Ray, with relative paths and a reward file that is called like a standard module."""
    folder = tmp_path_factory.mktemp("elsewhere")
    shutil.copytree(tiny_model, folder / "model")
    shutil.copy(tiny_recipe.parent / "reward.py", folder / "math.py")
    shutil.copy(tiny_recipe.parent / "train.jsonl", folder)
    strace = ["strace", "-f", "--seccomp-bpf", "-e", "trace=connect,sendto,sendmsg,sendmmsg", "-o", "network.log"]
    paths = ["model.path=model", "data.path=train.jsonl", "reward.name=math.py:lowercase", "run.dir=run"]
    result = rlcore(
        "train", tiny_recipe, "parallel.tp=2", *paths, cwd=folder, prefix=strace if shutil.which("strace") else ()
    )
    return folder, result


def test_ray_changes_nothing(traced_run, cpu_ranks, tiny_recipe, tmp_path):
    assert_same_run(traced_run[0] / "run", train_in_pool(cpu_ranks(1), tiny_recipe, tmp_path))


def test_plain_lines_and_no_noise_without_a_terminal(traced_run):
    _, result = traced_run
    assert re.search(r"^step 3/3  reward 0\.\d+  .* left$", result.stdout, re.MULTILINE)
    assert "\x1b" not in result.stdout and result.stderr == ""


@pytest.mark.skipif(not shutil.which("strace"), reason="needs strace")
def test_only_loopback_is_contacted(traced_run):
    log = (traced_run[0] / "network.log").read_text()
    addresses = set(re.findall(r'(?:inet_addr\(|inet_pton\(AF_INET6, )"([^"]+)"', log))
    assert addresses and addresses <= {"127.0.0.1", "::1", "::ffff:127.0.0.1"}
