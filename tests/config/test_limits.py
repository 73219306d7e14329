import pytest

from rlcore.config.load import load_recipe
from rlcore.core.errors import UserError

HEAD = "model: {path: m}\ndata: {path: d.jsonl}\nreward:\n  name: r.py:f\n  args:\n"


def repeating(reference, levels):
    lines = (f"    a{at + 1}: &a{at + 1} [{', '.join([reference % at] * 9)}]\n" for at in range(levels))
    return "    a0: &a0 [x]\n" + "".join(lines)


@pytest.mark.parametrize("is_included", [False, True])
@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (repeating("*a%d", 9), "the aliases repeat more than 10,000 values"),
        (repeating("'${reward.args.a%d}'", 9), "references repeat more than 10,000 values"),
        (repeating("'${..a%d}'", 9), "references repeat more than 10,000 values"),
        ("    a: &a [*a]\n", r"line 6: the alias \*a stands inside what it repeats"),
        ("    a: " + "[" * 5000 + "]" * 5000, "line 6: the values are nested more than 32 deep"),
        (
            "    a: &a " + "[" * 20 + "]" * 20 + "\n    b: " + "[" * 20 + "*a" + "]" * 20,
            "line 7: the values are nested",
        ),
    ],
    ids=["aliases", "references", "relative", "itself", "brackets", "deep aliases"],
)
def test_a_runaway_recipe_is_refused(tmp_path, text, cause, is_included):
    (tmp_path / "inner.yaml").write_text(HEAD + text)
    (tmp_path / "outer.yaml").write_text("defaults: [inner]")
    with pytest.raises(UserError, match=cause):
        load_recipe(str(tmp_path / ("outer.yaml" if is_included else "inner.yaml")))


def test_a_few_aliases_are_fine_and_an_override_is_checked_too(tmp_path):
    (file := tmp_path / "a.yaml").write_text(HEAD + repeating("*a%d", 2))
    assert load_recipe(str(file)).reward.args["a2"] == [[["x"]] * 9] * 9
    with pytest.raises(UserError, match="nested more than 32 deep"):
        load_recipe(str(file), ["reward.args.b=" + "[" * 200 + "]" * 200])
