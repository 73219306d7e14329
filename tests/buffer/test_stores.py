import json
import re
import socket
import sqlite3
import tarfile
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pytest
import sqlalchemy

from rlcore.buffer.records import read_groups, write_groups
from rlcore.buffer.store import ModelInfo, Store
from rlcore.config.schema.experience import BufferConfig
from rlcore.core.errors import SourceFailed, UserError
from rlcore.core.support import Support
from rlcore.core.trajectory import Fork, Group, Sample, Score, Trajectory
from rlcore.core.urls import Url, is_url
from tests.support.records import scored_group, trajectory

FIT = ModelInfo("model", "tokens", 1.0, vocab=101, context=64)
TEXT = "'); DROP TABLE x; -- \"\\ \0 %s :name ? \r\n \u2028 价格 السعر 🙂 \ud83d"


def store_at(name, fit=FIT, **settings):
    return Store(BufferConfig(store=Url.of(name) if is_url(str(name)) else str(name), **settings), fit)


def created(name, version=3, **settings):
    with patch("rlcore.buffer.store.FORMAT_VERSION", version):
        store = store_at(name, **settings)
        store.create()
    return store


def filled(name, draws=3, **settings):
    store = created(name, **settings)
    store.append([replace(scored_group(draw, [0, 1]), prompt=f"p{draw}") for draw in range(draws)], "run", 1)
    return store


def prompts(store):
    return [group.prompt for group in store.read(0, 10**6)]


@pytest.mark.parametrize("version", [2, 3])
def test_every_text_and_number_survives(new_store, version):
    logprobs = np.float32([-1e-30, 0, -np.pi])
    tokens = Trajectory(np.int32([5, 0, 100]), np.array([True, False, True]), logprobs, np.int32([3, -1, 4]), "stop", 2)
    narrowed = replace(tokens, support=Support(np.uint16([3, 0, 1]), np.int32([100, 7])) if version > 2 else None)
    samples = (
        Sample(narrowed, TEXT, Score(0.1 + 0.2, {TEXT: 1e-300}), turns=2),
        Sample(tokens, "", None, failure="unavailable"),
    )
    samples += (Sample(trajectory([]), "", Score(-1.0), failure="timeout"),)
    created(new_store, version).append([Group(0, TEXT, np.int32([1, 2]), samples, "maths")], "run", 5)
    (back,) = store_at(new_store).read(0, 9)
    assert (back.prompt, back.task_set, back.version) == (TEXT, "maths", 3)
    for ours, theirs in zip(back.samples, samples, strict=True):
        assert replace(ours, trajectory=None) == replace(theirs, trajectory=None)
        for name, value in vars(theirs.trajectory).items():
            np.testing.assert_equal(getattr(ours.trajectory, name), value, strict=True)


def tree_group():
    """It has more tokens than the model's context, though each of its three branches fits."""
    forks, mask = (Fork(30, None), Fork(60, -2)), np.arange(90) % 30 > 0
    tokens = replace(trajectory(range(90)), mask=mask, forks=forks, turn_sizes=(9, 20, 29, 29))
    return Group(0, "p", np.int32([1, 2]), (Sample(tokens, "", Score(1.0).with_turn_rewards([0, 0.5, 0, 2]), 4),))


def test_a_tree_survives_a_store_and_a_checkpoint(new_store, tmp_path):
    created(new_store).append([group := tree_group()], "run", 1)
    saved = read_groups(write_groups({"waiting": group}, tmp_path), tmp_path)["waiting"]
    for back in (*store_at(new_store).read(0, 9), saved):
        assert back.samples[0].score == group.samples[0].score
        np.testing.assert_equal(vars(back.samples[0].trajectory), vars(group.samples[0].trajectory))


def test_an_earlier_format_refuses_a_tree_before_it_writes(tmp_path):
    store = created(tmp_path / "a.jsonl", 2)
    with pytest.raises(SourceFailed, match="format 2, which cannot hold an episode that branches"):
        store.append([scored_group(1, [0]), tree_group()], "run", 1)
    assert store.count() == 0


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("[60,-2]", "[60,-3]", "must follow an earlier token"),
        ("[60,-2]", "[60,60]", "must follow an earlier token"),
        ("[30,null]", "[31,null]", "must follow an earlier token"),
        ("[[30,null],[60,-2]]", "[[60,59]]", "92 tokens, over the model's context"),
        ("[60,-2]", "[20,-2]", "rising places"),
        ("[9,20,", "[9,21,", "turn_lengths must"),
        ("[0.0,0.5,", "[0.5,", "a finite number for each turn"),
    ],
)
def test_a_damaged_tree_is_named(tmp_path, old, new, message):
    created(file := tmp_path / "a.jsonl").append([tree_group()], "run", 1)
    file.write_text(file.read_text().replace(old, new))
    with pytest.raises(SourceFailed, match=message):
        prompts(store_at(file))


def test_a_repeated_write_doubles_nothing(new_store):
    filled(new_store, 3)
    store = filled(new_store, 5)
    assert prompts(store) == ["p0", "p1", "p2", "p3", "p4"] and store.append([scored_group(1, [0])], "run", 1) == 2
    assert [group.draw for group in store.read(3, 1)] == [3] and store.append([scored_group(1, [0])], "other", 1) == 6


def test_writers_that_start_together_and_a_reader_that_follows(new_store):
    def write(name):
        store = store_at(new_store)
        store.create()
        seed = store.claim_seed(7, name)
        for step in range(10):
            groups = [replace(scored_group(draw, [0]), prompt=f"{name}{draw}") for draw in (2 * step, 2 * step + 1)]
            store.append(groups, name, step)
        return store.id, seed, store.claim_seed(7, name)

    with ThreadPoolExecutor() as threads:
        writers, seen = [threads.submit(write, name) for name in "abc"], []
        reader = store_at(new_store)
        reader.create()
        while not all(each.done() for each in writers) or len(seen) < reader.count():
            seen += [group.prompt for group in reader.read(len(seen), 7)]
    assert sorted(each.result() for each in writers) == [(reader.id, seed, seed) for seed in (7, 8, 9)]
    assert sorted(seen) == sorted(f"{name}{draw}" for name in "abc" for draw in range(20))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"tokenizer": "other", "path": "mine"}, "another tokenizer, that of model, so .* nothing to mine"),
        ({"temperature": 0.7}, "sampled with rollout.temperature=1.0, but this run has 0.7"),
    ],
)
def test_one_that_does_not_fit_is_refused(new_store, change, message):
    late = store_at(new_store, replace(FIT, **change))
    filled(new_store)
    for refused in (late.create, lambda: store_at(new_store, replace(FIT, **change))):
        with pytest.raises(UserError, match=message):
            refused()


def test_a_later_format_is_refused(new_store):
    with patch("rlcore.buffer.log.FORMAT_VERSION", 4):
        filled(new_store, version=4)
    with pytest.raises(UserError, match="has format 4, and this rlcore reads up to 3; upgrade rlcore"):
        store_at(new_store)


def test_opening_writes_nothing(tmp_path):
    assert store_at(tmp_path / "a/b.jsonl").count() == store_at(f"sqlite:///{tmp_path}/a/b.db").count() == 0
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("cut", [2, 40, 250])
@pytest.mark.parametrize("rest", [b"", b"\n", b"\0" * 9])
def test_a_torn_last_line_costs_only_that_record(tmp_path, capsys, cut, rest):
    filled(file := tmp_path / "a.jsonl")
    file.write_bytes(torn := file.read_bytes()[:-cut] + rest)
    assert prompts(store_at(file)) == ["p0", "p1"] and file.read_bytes() == torn
    assert capsys.readouterr().err.count("a.jsonl, line 4 is torn") == 1
    assert prompts(filled(file, 4)) == ["p0", "p1", "p2", "p3"]
    assert len([json.loads(line) for line in file.read_text().splitlines()]) == 5
    assert torn.endswith((tmp_path / "a.jsonl.torn").read_bytes()[:-1])


def test_a_repeated_write_adds_no_line(tmp_path):
    """rlcore's reader would pass over it, but a user's script would not."""
    filled(file := tmp_path / "a.jsonl")
    before = file.read_bytes()
    filled(file)
    assert file.read_bytes() == before


def test_a_torn_header_costs_nothing(tmp_path):
    (file := tmp_path / "a.jsonl").write_text('{"note":"sto')
    assert prompts(filled(file, 1)) == ["p0"]


def test_a_file_that_an_editor_has_saved(tmp_path, capsys):
    filled(file := tmp_path / "a.jsonl", 2)
    file.write_bytes(b"\xef\xbb\xbf" + file.read_bytes().replace(b"\n", b"\r\n\r\n").rstrip())
    filled(file, 3)
    assert prompts(store_at(file)) == ["p0", "p1", "p2"] and capsys.readouterr().err == ""


@pytest.mark.parametrize("content", ['{"prompt": "a"}\n', "prompt,answer", "[1]", "x" * 10**6])
def test_another_file_is_left_alone(tmp_path, content):
    (file := tmp_path / "a.jsonl").write_text(content)
    with pytest.raises(UserError, match="is not an experience store"):
        store_at(file)
    assert file.read_text() == content


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"prompt":"p1"', '"prompt":p1', "line 3 is not one JSON object"),
        ("\n", "\r", "line 1 is not one JSON object that ends in a line feed"),
        ('"group":"run/1"', '"grp":1', "line 3 is not a valid record"),
        ('"draw":1,', "", "group 2 cannot be used: it lacks 'draw'"),
        ('"reward":1', '"reward":"1"', "a value has the wrong type"),
        ('"step":1,"tokenizer":"tokens"', '"tokenizer":"x"', "written with another tokenizer"),
        ('"BwAAAAgAAAA="', '"BwAAAGUAAAA="', "it has token 101, which is outside the model's vocabulary"),
        ('"BwAAAAgAAAA="', '"BwAAAAgA"', "ids_base64 must be the base64 of 4-byte numbers"),
        ('"BwAAAAgAAAA="', '"BwAA*AAgAAAA="', "ids_base64 must be the base64 of 4-byte numbers"),
        ('"AACAvwAAgL8="', '"AACAvw=="', "differ in length"),
        ('"AACAvwAAgL8="', '"AACAvwAAwH8="', "logprobs_base64 must hold finite numbers"),
        ('"mask_runs":[[1,2]]', '"mask_runs":[[1,999999999999]]', "ids and mask_runs differ in length"),
        ('"mask_runs":[[1,2]]', '"mask_runs":[[1,3],[0,-1]]', "mask_runs must be pairs"),
        ('"ids":[7,8]', '"ids":[7,8.5]', "ids must be a list of whole numbers"),
        ('"ids":[7,8]', '"ids":[7]', "differ in length"),
        ('"logprobs":[-1.0', '"logprobs":[NaN', "logprobs must be a list of finite numbers"),
        ('"prompt_ids":[', '"prompt_ids":[' + "1," * 61, "65 tokens, over the model's context of 64"),
    ],
)
def test_a_damaged_record_is_named(tmp_path, old, new, message):
    is_in_a_list = old.startswith(('"ids"', '"logprobs"', '"prompt_ids"'))
    filled(file := tmp_path / "a.jsonl", version=2 if is_in_a_list else 3)
    file.write_text(file.read_text().replace(old, new))
    with pytest.raises((UserError, SourceFailed), match=message):
        prompts(store_at(file))


def test_a_line_that_was_edited_to_another_length_is_whole(tmp_path):
    filled(file := tmp_path / "a.jsonl")
    file.write_text(file.read_text().replace('"p0"', '""').replace('"p1"', '"longer"').replace('"p2"', '"2"'))
    assert prompts(filled(file, 4)) == ["", "longer", "2", "p3"]


def test_a_last_line_with_a_hole_is_torn(tmp_path):
    filled(file := tmp_path / "a.jsonl")
    file.write_bytes(file.read_bytes().replace(b'"p2"', bytes(4)))
    assert prompts(store_at(file)) == ["p0", "p1"]


@pytest.mark.parametrize("version", [1, 2])
def test_an_earlier_format_keeps_getting_records_that_its_release_reads(tmp_path, version):
    filled(file := tmp_path / "a.jsonl", 1, version=version)
    assert prompts(filled(file, 2)) == ["p0", "p1"]
    header, *groups = map(json.loads, file.read_text().splitlines())
    assert header["format"] == version and [group["samples"][0]["ids"] for group in groups] == [[7, 8]] * 2


@pytest.mark.parametrize("name", ["{}/groups.jsonl", "sqlite:///{}/groups.db"])
def test_a_frozen_store_of_format_2_opens_whole_and_grows(tmp_path, name):
    with tarfile.open(Path(__file__).parents[1] / "frozen/store-format-2.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    store = filled(name := name.format(tmp_path), 4)
    assert prompts(store_at(name)) == ["old 0", "old 1", "old 2", "p3"] and store.claim_seed(0, "other") == 1
    scored, timed_out, left_out = store.read(2, 1)[0].samples
    assert (scored.score, scored.turns, scored.response) == (Score(0.5, {"accuracy": 1.0}), 2, "价格")
    assert (timed_out.failure, timed_out.score, left_out.score) == ("timeout", Score(-1.0), None)
    tokens = scored.trajectory
    assert (tokens.ids.tolist(), tokens.mask.tolist()) == ([5, 0, 100], [True, False, True])
    assert (tokens.logprobs.tolist(), tokens.versions.tolist()) == ([-0.25, 0, np.float32(-np.pi)], [3, -1, 4])


def test_a_step_is_never_held_as_text_and_opening_parses_at_most_one_group(new_store):
    sample, fit = Sample(trajectory([7] * 8000), "text", Score(1.0)), replace(FIT, context=9000)
    store, groups = created(new_store, fit=fit), [Group(draw, "", np.int32([1]), (sample,)) for draw in range(60)]
    store.append(groups[:1], "run", 1)
    tracemalloc.start()
    try:
        with patch("json.loads", wraps=json.loads) as loads:
            store.append(groups, "run", 1)
            assert tracemalloc.get_traced_memory()[1] < 12 * 8000 * 11  # a group has 11 bytes a token
            assert store_at(new_store, fit).count() == 60
    finally:
        tracemalloc.stop()
    assert sum(len(call.args[0]) > 8000 for call in loads.call_args_list) <= 1


def test_the_manuals_lines_read_a_store(tmp_path, monkeypatch, capsys):
    page = (Path(__file__).parents[2] / "docs/experience.md").read_text()
    filled(tmp_path / "groups.jsonl", 1)
    monkeypatch.chdir(tmp_path)
    exec(re.search(r"```python\n(.*?)```", page, re.DOTALL)[1])
    assert capsys.readouterr().out == "0 [7 8] [-1. -1.] [1 1]\n1 [7 8] [-1. -1.] [1 1]\n"


def test_a_deleted_row_is_noticed(tmp_path):
    store = filled(f"sqlite:///{tmp_path}/a.db")
    with sqlite3.connect(tmp_path / "a.db") as connection:
        connection.execute("DELETE FROM rlcore_groups WHERE position = 2")
    with pytest.raises(SourceFailed, match="lacks group 2"):
        prompts(store)


def test_a_commit_whose_answer_is_lost_is_not_doubled(postgres):
    store, lost = filled(postgres.new_database(), 1, retry_seconds=0), []
    commit = sqlalchemy.engine.default.DefaultDialect.do_commit

    def do_commit(dialect, connection):
        commit(dialect, connection)
        if not lost:
            lost.append(1)
            raise dialect.loaded_dbapi.OperationalError("server closed the connection unexpectedly")

    with patch.object(sqlalchemy.engine.default.DefaultDialect, "do_commit", do_commit):
        assert store.append([scored_group(1, [0])], "run", 2) == 2
    assert lost and [group.draw for group in store.read(0, 9)] == [0, 1]


@pytest.mark.faults
def test_retries_are_counted_and_hide_the_password(postgres, capsys):
    store = filled(postgres.new_database(), retries=3, retry_seconds=0.01)
    postgres.crash()
    try:
        with pytest.raises(SourceFailed, match=r"(?s)refused.*buffer.retries=3") as error:
            store.count()
    finally:
        postgres.start()
    warnings = capsys.readouterr().err
    assert warnings.count(" of 3 in 0.01 s") == 3 and "hunter2" not in warnings + str(error.value)
    assert store.count() == 3


def test_an_unreachable_database_is_refused_with_the_cause(postgres, tmp_path):
    url = postgres.new_database()
    (tmp_path / "text.db").write_text("not a database, though long enough for a header")
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        for name, cause in {
            url.replace(str(postgres.port), str(unused.getsockname()[1])): "Connection refused",
            url.replace("hunter2", "hunter22"): "password authentication failed",
            f"{url}_none": "does not exist",
            url.replace("postgresql", "postgress"): "is not a database URL",
            url.replace("postgresql", "postgresql+pg8000"): "needs the module pg8000",
            f"sqlite:///{tmp_path}/text.db": "file is not a database",
            "sqlite://a.db": "names no file",
        }.items():
            with pytest.raises(UserError, match=cause) as error:
                store_at(name)
            assert "hunter2" not in str(error.value)
