import pytest

from tests.support.postgres import running_postgres
from tests.support.runs import traced


@pytest.mark.parametrize(("ci", "outcome"), [("", pytest.skip.Exception), ("true", pytest.fail.Exception)])
@pytest.mark.parametrize(("use", "name"), [(traced, "strace"), (lambda: running_postgres().__enter__(), "initdb")])
def test_a_missing_program_skips_a_test_and_fails_it_in_ci(monkeypatch, ci, outcome, use, name):
    monkeypatch.setenv("CI", ci)
    monkeypatch.setattr("shutil.which", lambda name: None)
    with pytest.raises((pytest.skip.Exception, pytest.fail.Exception), match=f"needs the program {name}") as raised:
        use()
    assert raised.type is outcome
