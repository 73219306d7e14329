import json

import numpy as np
import pytest

from rlcore.run.log import last_metrics
from rlcore.studio.curves import BUCKETS, curve_of, drawing_of
from rlcore.studio.history import history_of
from tests.support.runs import write_jsonl


def history(folder, rows):
    write_jsonl(folder / "metrics.jsonl", rows)
    return history_of(folder)


def lines_of(points):
    return [part["step"].tolist() for _, part in points.groupby("part")]


@pytest.mark.parametrize("smoothing", [1, 100])
def test_thinning_keeps_spikes_and_gaps(tmp_path, smoothing):
    values = dict(enumerate(np.random.default_rng(0).normal(size=20_000).tolist(), start=1))
    values |= {7_777: 99.0, 12_345: -50.0, 15_001: None}
    steps = history(tmp_path, [{"step": step, "a": value} for step, value in values.items()])
    drawing = drawing_of({0: curve_of(steps, "a", smoothing), 1: curve_of(steps[:10_000] * 0 + 2, "a", smoothing)})
    points = (drawing.unsmoothed if smoothing > 1 else drawing.points).query("run == 0")
    assert len(points) <= 2 * BUCKETS + 6 and {7_777, 12_345} <= set(points["step"])
    assert points["value"].tolist() == [values[step] for step in points["step"]]
    assert [(line[0], line[-1]) for line in lines_of(points)] == [(1, 15_000), (15_002, 20_000)]
    told = drawing.hover.set_index("step")
    assert told["run0"][7_777].split()[0] == "99" and told["run1"][7_777] == "2" and told["run1"][12_345] == "no value"
    if smoothing > 1:
        step, value = drawing.points.query("run == 0")[["step", "value"]].to_numpy()[50]
        assert value == pytest.approx(np.mean([values[int(step) - back] for back in range(100)]))


def test_an_evaluation_is_missing_only_where_one_was_made(tmp_path):
    rows = [{"step": step, "a": 1} for step in range(9) if step != 3]
    for row, value in zip(rows[::2], [0.1, 0.2, None, 0.4], strict=True):
        row |= {"eval/x/reward": value, "eval/x/reward_low": 0.05, "eval/x/reward_high": 0.5, "eval/x/incomplete": 0}
    rows[0]["eval/x/incomplete"] = 1
    steps = history(tmp_path, rows)
    drawing = drawing_of({0: curve_of(steps, "eval/x/reward", smoothing=5)})
    assert lines_of(drawing.points) == [[0, 2], [7]] and drawing.points["alone"].tolist() == [False, False, True]
    assert drawing.hover["run0"].tolist() == ["0.1 (0.05 to 0.5, incomplete)", "0.2 (0.05 to 0.5)", "0.4 (0.05 to 0.5)"]
    assert lines_of(drawing_of({0: curve_of(steps, "a")}).points) == [[0, 1, 2], [4, 5, 6, 7, 8]]
    assert drawing_of({0: curve_of(steps, "b"), 1: curve_of(history_of(tmp_path / "new"), "eval/x/reward")}) is None


def test_a_live_file_is_followed(tmp_path):
    def after(text, mode="a"):
        with (tmp_path / "metrics.jsonl").open(mode) as file:
            file.write(text)
        return history_of(tmp_path).fillna(-1).to_dict("index")

    assert after('{"step": 1, "a": 1}\n{"step": 2, "a"') == {1: {"a": 1}}
    assert after(': null, "b": 0.5}\n') == {1: {"a": 1, "b": -1}, 2: {"a": -1, "b": 0.5}}
    resumed = '{"step": 1, "a": 1}\n{"step": 2, "a": 2}\n{"step": 3, "a": 3}\n'
    assert after(resumed, "w") == {1: {"a": 1}, 2: {"a": 2}, 3: {"a": 3}}
    for damage in ("\0\0\n", '{"step": 4, "a": "x"}\n', '{"a": 1}\n', "[1]\n", "\n"):
        assert list(after(damage)) == [1, 2, 3]
    assert after('{"step": 4, "a": 4}\n')[4] == {"a": 4}


def test_the_last_rows_are_found_from_the_end(tmp_path):
    rows = [{"step": 0, "eval/x/reward": 1}, *({"step": step, "a": 0.5} for step in range(1, 5000))]
    (tmp_path / "metrics.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows) + '{"step": 5000, "eval/')
    assert [last_metrics(tmp_path, prefix) for prefix in ("step", "eval/", "b")] == [rows[-1], rows[0], {}]
