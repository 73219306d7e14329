"""Worker processes and the cache make a large set quicker to read, and change nothing else."""

import os
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from rlcore.chat.format import ChatFormat
from rlcore.config.load import load_recipe
from rlcore.config.sets import training_sets
from rlcore.core.errors import UserError
from rlcore.data import cache, row_set
from rlcore.data.cache import RowCache
from rlcore.data.examples import ExampleParser
from rlcore.data.row_set import DataBlock, RowSet
from rlcore.data.tasks import TaskParser
from rlcore.data.workers import map_in_workers
from rlcore.rewards.function import RequiredInputs
from tests.support import tiny
from tests.support.runs import write_jsonl

ROWS = [{"prompt": f"q {n % 50}", "answer": n % 50, "response": "r", "chosen": "a", "rejected": "b"} for n in range(60)]
DATED = tiny.TEMPLATE + "{{ strftime_now('%d') }}"


@pytest.fixture(autouse=True)
def every_set_counts_as_large(monkeypatch, tmp_path):
    for name, value in {"MIN_CACHED_BYTES": 0, "CHUNKS_BEFORE_WORKERS": 1, "_CHUNK_ROWS": 4}.items():
        monkeypatch.setattr(row_set, name, value)
    monkeypatch.setenv("RLCORE_ROW_CACHE", str(tmp_path / "cache"))
    monkeypatch.delenv("RLCORE_ROW_CACHE_GIB", raising=False)


@pytest.fixture(scope="module")
def chat(tiny_model):
    return ChatFormat(tiny_model)


@pytest.fixture
def read(chat, tmp_path, monkeypatch):
    def rows_of(rows=ROWS, *overrides, workers=0, cached=True, keep_going=False, objective=None, chat=chat, **parts):
        monkeypatch.setattr(row_set, "worker_count", lambda: workers)
        path = write_jsonl(tmp_path / "rows.jsonl", rows) if isinstance(rows, list) else rows
        values = {"model": {"path": "m"}, "data": {"path": str(path)}, "rollout": {"max_new_tokens": 10}}
        recipe = load_recipe(values, overrides)
        (spec,) = training_sets(recipe)
        chat = chat.for_set(spec.data, "data")
        if objective:
            parser = ExampleParser(objective, chat, 101, 60, spec.data, "data")
        else:
            usual = {"tools": [], "instructions": "", "needs": RequiredInputs("anything"), "vocab": 101, "context": 400}
            parser = TaskParser(spec, chat, **usual | parts)
        block = DataBlock(spec.data, "data", recipe.data.curriculum, keep_going)
        result = RowSet(parser, block, RowCache.from_environment() if cached else None)
        return result, parser

    return rows_of


def everything(rows, parser):
    summary = {name: value for name, value in vars(rows).items() if name not in ("items", "is_from_cache", "block")}
    return summary, repr(list(rows.items)), parser.findings.answer_key, parser.findings.warnings


def changed(changes, rows=ROWS):
    return [row | changes.get(at, {}) for at, row in enumerate(rows)]


def entries():
    return sorted(RowCache.from_environment().folder.iterdir())


@pytest.mark.parametrize(
    ("objective", "fingerprint"),
    [(None, "a75eb8e75642365c"), ("sft", "f16bd94e9782b5a6"), ("dpo", "511340cc4c936754")],
)
def test_fingerprints_stay_those_of_released_checkpoints(read, objective, fingerprint):
    parallel, again = read(objective=objective, workers=3), read(objective=objective)
    assert again[0].is_from_cache and not parallel[0].is_from_cache
    assert everything(*parallel) == everything(*again) == everything(*read(objective=objective, cached=False))
    assert again[0].fingerprint.startswith(fingerprint)


def test_dropped_rows_and_warnings_are_the_same_from_workers_and_from_the_cache(read, capsys):
    rows = changed({9: {"prompt": "x" * 500}, 21: {"answer": None}, 30: {"input": "lost"}, 41: {"input": "too"}})
    settings = "data.drop_overlong=true data.deduplicate=true reward.name=mine.py:f data.curriculum.name=difficulty"
    rows, results = [row | {"difficulty": len(row["prompt"])} for row in rows], []
    for options in ({"cached": False}, {"workers": 3}, {}):
        found, parser = read(rows, *settings.split(), **options)
        results.append((everything(found, parser), capsys.readouterr().err))
    assert results[0] == results[1] == results[2] and found.is_from_cache
    assert (found.overlong.count, found.unanswered.count, found.dropped_duplicates) == (1, 1, 9)
    assert results[0][1].count("warning: ") == 1 and "line 31: the model would not see" in results[0][1]


def test_the_first_bad_row_is_named_even_if_a_later_line_cannot_be_read(read, tmp_path):
    file = write_jsonl(tmp_path / "bad.jsonl", changed({54: {"prompt": ""}, 57: {"prompt": 3}}))
    assert read(file, workers=3, keep_going=True)[0].bad == read(file, keep_going=True)[0].bad
    file.write_text(file.read_text() + "\n{")
    with pytest.raises(UserError, match="line 55: prompt is empty"):
        read(file, workers=3)
    assert not RowCache.from_environment().folder.exists()


def test_what_a_late_row_decides_holds_for_all_workers(read):
    rows = changed({9: {"solution": 1, "level": 1}, 13: {"answer": 2, "solution": 3}}, [{"prompt": "q"}] * 30)
    tasks, parser = read(rows, workers=3, needs=RequiredInputs("nothing", ("level",)))
    assert parser.answer_key == "solution" and tasks.items[13].answer == 3
    pairs = changed({20: {"rejected": "b"}}, [ROWS[0] | {"rejected": "a"}] * 30)
    assert len(read(pairs, workers=3, objective="dpo")[0]) == 30


def test_results_come_in_order_and_a_dead_workers_share_is_left_to_the_caller():
    def square(number):
        if number == 4:
            os.kill(os.getpid(), signal.SIGKILL)
        return number**2, os.getpid()

    results = list(map_in_workers(square, iter(range(9)), 3))
    assert [number for number, _ in results] == list(range(9))
    assert [result and result[0] for _, result in results] == [0, 1, 4, 9, None, 25, 36, None, 64]
    pids = {result[1] for _, result in results if result}
    assert len(pids) == 3 and not any(map(psutil.pid_exists, pids))


def test_workers_end_with_a_killed_parent():
    program = """if True:
        import itertools, os, signal
        from rlcore.data.workers import map_in_workers
        for number, pid in map_in_workers(lambda _: os.getpid(), itertools.count(), 3):
            if number == 5:
                os.kill(os.getpid(), signal.SIGKILL)
    """
    # The output's pipe stays open as long as any worker lives.
    assert subprocess.run([sys.executable, "-c", program], capture_output=True, timeout=120).returncode == -9


def test_threads_can_read_items_at_once(read, monkeypatch):
    monkeypatch.setattr(row_set, "MAX_BYTES_IN_MEMORY", 100)
    items = read()[0].items
    with ThreadPoolExecutor(8) as threads:
        assert list(threads.map(lambda at: items[at].row, list(range(60)) * 20)) == ROWS * 20


def test_anything_that_changes_the_result_misses_the_cache(read, tiny_model, tmp_path, monkeypatch):
    def is_cached(*arguments, **options):
        return read(*arguments, **options)[0].is_from_cache

    assert not is_cached() and is_cached(ROWS, "train.seed=7") and is_cached(keep_going=True)
    assert not is_cached(changed({59: {"response": "s"}}))
    settings = ["data.system_prompt=s", "data.max_rows=9", "rollout.max_new_tokens=9", "reward.name=mine.py:f"]
    for setting in [*settings, "data.use_chat_template=false", "data.curriculum={name: difficulty, key: answer}"]:
        assert not is_cached(ROWS, setting), setting
    other = tiny.save_tokenizer(tmp_path / "other")
    (other / "tokenizer.json").write_text((other / "tokenizer.json").read_text().replace("<think>", "<ponder>"))
    chats = [ChatFormat(other), *(ChatFormat(tiny_model, template=DATED, date=f"2026-03-0{day}") for day in (1, 2))]
    parts = {
        "tools": [{"name": "t"}],
        "instructions": "i",
        "needs": RequiredInputs("comparable"),
        "vocab": 102,
        "context": 401,
    }
    for name, value in [*parts.items(), ("objective", "sft"), ("objective", "dpo"), *(("chat", one) for one in chats)]:
        assert not is_cached(**{name: value}) and is_cached(**{name: value}), name
    assert is_cached(chat=ChatFormat(tiny_model, date="2026-03-05"))  # its template does not read the date
    monkeypatch.setattr(cache, "_software", lambda: ["another release"])
    assert not is_cached()


def test_a_saved_data_set_and_a_pattern_are_cached_by_their_files(read, tmp_path):
    import datasets

    for rows in (ROWS, ROWS[::-1]):
        datasets.Dataset.from_list(rows).save_to_disk(tmp_path / "saved")
        write_jsonl(tmp_path / f"part-{rows[0]['answer']}.jsonl", rows)
        for path in (tmp_path / "saved", tmp_path / "part-*.jsonl"):
            assert [read(path)[0].is_from_cache for _ in range(2)] == [False, True]


def test_what_cannot_be_keyed_is_not_cached(read, tiny_model, tmp_path, monkeypatch):
    (tmp_path / "mine.py").write_text(f"def load(): return {ROWS}")
    read(ROWS, f"data.loader={tmp_path}/mine.py:load")
    read(chat=ChatFormat(tiny_model, template=DATED))  # the template reads the clock
    check_all = RowSet._check_all

    def edit_meanwhile(self, *arguments):
        write_jsonl(tmp_path / "rows.jsonl", ROWS[:9])
        check_all(self, *arguments)

    monkeypatch.setattr(RowSet, "_check_all", edit_meanwhile)
    read()
    assert not (tmp_path / "cache").exists()


@pytest.mark.parametrize("damage", ["emptied", "cut", "flipped", "of another set", "readable by others"])
def test_an_entry_that_cannot_be_trusted_is_made_again(read, damage):
    read(ROWS[:9])
    (other,) = entries()
    expected = everything(*read())
    (entry,) = set(entries()) - {other}
    content = entry.read_bytes()
    changes = {"emptied": b"", "cut": content[:-9], "flipped": content.replace(b"q 7", b"q 8", 1)}
    entry.write_bytes((changes | {"of another set": other.read_bytes()}).get(damage, content))
    entry.chmod(0o644 if damage == "readable by others" else 0o600)
    rows, parser = read()
    assert not rows.is_from_cache and everything(rows, parser) == expected and read()[0].is_from_cache
    assert (entry.stat().st_mode & 0o777, entry.parent.stat().st_mode & 0o777) == (0o600, 0o700)


def test_a_cache_that_cannot_be_used_only_warns(read, tmp_path, monkeypatch, capsys):
    read()
    entries()[0].parent.chmod(0o777)
    assert not read()[0].is_from_cache and "other users have access" in capsys.readouterr().err
    monkeypatch.setenv("RLCORE_ROW_CACHE", str(tmp_path / "rows.jsonl"))
    assert len(read()[0]) == 60 and "Not a directory" in capsys.readouterr().err
    monkeypatch.setenv("RLCORE_ROW_CACHE_GIB", "0")
    assert len(read()[0]) == 60 and not capsys.readouterr().err


def test_the_entries_used_longest_ago_make_room(tmp_path, capsys):
    store = RowCache(tmp_path / "small", 350)

    def write(key, days_ago, size=100):
        store.write(key, [bytes(size)], size)
        os.utime(store.folder / f"{key}.rows", (time.time() - days_ago * 86400,) * 2)

    for key, days_ago in {"expired": 40, "a": 3, "b": 2, "c": 1}.items():
        write(key, days_ago)
        assert (store.folder / "expired.rows").exists() == (key == "expired")
    (abandoned := store.folder / "x.rows.partial-00000000").touch()
    os.utime(abandoned, (0, 0))
    assert b"".join(store.read("a")) == bytes(100)
    write("d", 0)
    store.write("large", [bytes(400)], 400)
    assert sorted(path.name for path in store.folder.iterdir()) == ["a.rows", "c.rows", "d.rows"]
    assert "the cache may hold" in capsys.readouterr().err
