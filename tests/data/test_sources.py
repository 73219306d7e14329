"""Rows arrive as written, from every kind of source."""

import gzip
import json
import re

import pytest

from rlcore.config.schema.tasks import DataConfig
from rlcore.core.errors import UserError
from rlcore.data import ages
from rlcore.data.sources import read_rows, resolve_path

ROWS = [
    {"prompt": 'Who is "007", again?', "answer": "007"},
    {"prompt": "价格是多少？\nЦена; السعر", "answer": "1.50"},  # noqa: RUF001
    {"prompt": "When?", "answer": "2024-01-02"},
    {"prompt": "Sodium?", "answer": "NA"},
]
CSV = 'prompt,answer\n"Who is ""007"", again?",007\n"价格是多少？\nЦена; السعر",1.50\nWhen?,2024-01-02\nSodium?,NA\n'  # noqa: RUF001
TSV = re.sub(r",(?=answer|007|1\.50|2024|NA)", "\t", CSV)
JSONL = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)
TEXTS = {"a.csv": CSV, "a.TSV": TSV, "a.jsonl": JSONL, "lines.json": JSONL, "a.json": json.dumps(ROWS, indent=1)}


def rows_of(path, key="data", **settings):
    return [row for _, row in read_rows(DataConfig(path=str(path), **settings), key)]


@pytest.fixture
def read(tmp_path):
    def rows(name, content, **settings):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return rows_of(tmp_path / name, **settings)

    return rows


@pytest.mark.parametrize("name", TEXTS)
def test_a_file_as_people_save_it(read, name):
    text = TEXTS[name]
    for content in [text, text.rstrip(), f"\n{text}\n  \n".replace("\n", "\r\n").encode("utf-8-sig")]:
        assert read(name, content) == ROWS
    assert read(f"{name}.gz", gzip.compress(text.encode())) == ROWS


def test_numbers_in_json_print_as_typed_and_no_null_is_added(read):
    answers = ["0", "1.50", '"007"', "1e3", "12345678901234567890123"]
    rows = read("a.jsonl", "".join(f'{{"answer": {answer}}}\n' for answer in answers) + '{"extra": 2}')
    assert [str(row["answer"]) for row in rows[:-1]] == [answer.strip('"') for answer in answers]
    assert [list(row) for row in rows[-2:]] == [["answer"], ["extra"]]


@pytest.mark.parametrize(
    ("content", "settings"),
    [
        ("prompt, answer\nq, 1\n", {}),
        ("prompt,answer,,\n,,,\nq,1,,\n", {}),
        (",prompt,answer\n0,q,1\n", {}),
        ("prompt;answer\nq;1\n", {}),
        ('"prompt";"answer"\n"q";"1"\n', {}),
        ("prompt\tanswer\nq\t1\n", {}),
        ("\ufeffsep=;\r\nPROMPT;Answer\r\nq;1\r\n", {}),
        ("sep=,\nPrompt, Answer\nq, 1\n", {}),
        ("prompt;answer\nq;1\n", {"separator": ";"}),
        ("prompt\tanswer\nq\t1\nr\t2\n", {"separator": "tab", "max_rows": 1}),
    ],
)
def test_forms_of_a_table(read, content, settings):
    assert read("a.csv", content, **settings) == [{"prompt": "q", "answer": "1"}]


def test_a_chat_in_a_cell(read):
    assert read("a.csv", 'prompt\n"[{""role"": ""user""}]"\n[1]') == [{"prompt": [{"role": "user"}]}, {"prompt": "[1]"}]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", "\n", "holds no rows"),
        ("a.csv", "prompt,answer\n", "holds no rows"),
        ("a.jsonl", '{}\n\n{"prompt": "hi",', "a.jsonl, line 3 is not valid JSON"),
        ("a.jsonl", "[{}]", "line 1 is not a JSON object"),
        ("a.json", "[{},\n3]", "a.json, row 2 is not a JSON object"),
        ("a.json", "[{},\n{]", "a.json, line 2 is not valid JSON"),
        ("a.jsonl", JSONL.encode("utf-16"), "line 1 is not UTF-8"),
        ("a.json", TEXTS["a.json"].encode("utf-16-le"), "line 1 is not UTF-8"),
        ("a.csv", "prompt\nq\ncafé".encode("cp1252"), "line 3 is not UTF-8"),
        ("a.csv", "My questions\nprompt,answer\nq,1\n", "if that is a title above the header"),
        ("a.csv", "My questions,\nprompt,answer\nq,1\n", "if that is a title above the header"),
        ("a.csv", "prompt,answer\nq,1,234\n", "line 2 has 3 cell(s), and line 1 names 2"),
        ("a.csv", 'prompt,answer\n"a\nb",1\nq\n', "line 4 has 1 cell(s)"),
        ("a.csv", 'prompt,answer\n"q,1\nr,2\n', "line 2 is not valid (unexpected end of data)"),
        ("a.tsv", 'prompt\tanswer\n"Hi\t1\nq\t2\n5 ft 3"\t3\n', "line 2: a cell begins with"),
        ("a.csv", "prompt,prompt\nq,1\n", "names the column 'prompt' twice"),
        ("a.csv", CSV + CSV, "line 7 repeats the header"),
        ("a.csv", "prompt\n\"[{'role': 'user'\"", "looks like a chat, but is not JSON"),
        ("a.parquet", CSV, "cannot be read as Parquet"),
        ("a.jsonl.gz", JSONL, "cannot be read: Not a gzipped file"),
        ("a.xlsx", b"PK", ".xlsx files are not read"),
        pytest.param("a.jsonl", "x" * 2**23, "longer than the limit of 4 MiB (data.max_row_mib)", id="long line"),
        pytest.param("a.csv", 'prompt\n"' + ("x" * 999 + "\n") * 2**13, "a cell longer than the limit", id="long cell"),
    ],
)
def test_a_bad_file_names_its_cause(read, name, content, message):
    with pytest.raises(UserError, match=re.escape(message)):
        read(name, content)


def test_a_pattern_reads_its_files_in_order(tmp_path):
    (tmp_path / "b.csv").write_text("prompt\nsecond")
    (tmp_path / "a.jsonl").write_text('{"prompt": "first"}')
    assert rows_of(tmp_path / "*") == [{"prompt": "first"}, {"prompt": "second"}]
    for path, message in {tmp_path / "*.tsv": "matches no file", tmp_path: r"a pattern such as .*/\*\.csv"}.items():
        with pytest.raises(UserError, match=message):
            rows_of(path)


@pytest.fixture
def datasets(tmp_path, monkeypatch):
    import datasets

    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    return datasets


def test_parquet_and_save_to_disk(datasets, tmp_path):
    both = datasets.DatasetDict(train=datasets.Dataset.from_list(ROWS), test=datasets.Dataset.from_list(ROWS[:1]))
    both["train"].to_parquet(tmp_path / "a.parquet")
    both.save_to_disk(tmp_path / "both")
    assert rows_of(tmp_path / "a.parquet") == rows_of(tmp_path / "both") == rows_of(tmp_path / "both/train") == ROWS
    assert rows_of(tmp_path / "both", split="test") == ROWS[:1]
    with pytest.raises(UserError, match=r"has several splits; set eval\.sets\.a\.split to one of: train, test"):
        rows_of(tmp_path / "both", "eval.sets.a")
    with pytest.raises(UserError, match="no split tset; did you mean test"):
        rows_of(tmp_path / "both", split="tset")
    with pytest.raises(UserError, match="split=test has no effect"):
        rows_of(tmp_path / "a.parquet", split="test")


def test_a_hub_data_set_as_a_clone_and_by_name_from_the_cache(datasets, tmp_path):
    files = {
        ("main", "train"): ROWS,
        ("main", "test"): ROWS[1:],
        ("other", "train"): ROWS[2:],
        ("other", "test"): ROWS[3:],
    }
    for (subset, split), rows in files.items():
        datasets.Dataset.from_list(rows).to_parquet(tmp_path / f"sums/{subset}-{split}.parquet")
    splits = [{"split": split, "path": f"%s-{split}.parquet"} for split in ("train", "test")]
    card = "".join(
        f"- config_name: {name}\n  data_files: {json.dumps(splits) % (name, name)}\n" for name in ("main", "other")
    )
    (tmp_path / "sums/README.md").write_text(f"---\nconfigs:\n{card}---\n")
    assert {key: rows_of(tmp_path / "sums", subset=key[0], split=key[1]) for key in files} == files
    with pytest.raises(UserError, match=r"set data\.subset to one of \['main', 'other'\]"):
        rows_of(tmp_path / "sums")
    (tmp_path / "cache/sums").rename(tmp_path / "cache/someone___sums")  # where a download would have put it
    assert rows_of(resolve_path("someone/sums"), subset="main", split="test") == ROWS[1:]
    with pytest.raises(UserError, match="is not a file, and could not be fetched from Hugging Face"):
        rows_of("someone/else")


def test_a_loader_gets_what_it_names(tmp_path):
    (tmp_path / "mine.py").write_text("def load(path, split='all'):\n  yield {'got': [path, split]}\n  yield 1 / 0")
    loader = f"{tmp_path}/mine.py:load"
    assert rows_of("any thing", loader=loader, split="dev", max_rows=1) == [{"got": ["any thing", "dev"]}]
    with pytest.raises(UserError, match=r"(?s)mine.py\", line 3.*ZeroDivisionError"):
        rows_of("a", loader=loader)
    with pytest.raises(UserError, match="the loader has no argument of that name"):
        rows_of("a", loader=loader, subset="b")


def test_a_loaders_arrays_become_lists(tmp_path):
    source = "import numpy as np\ndef load(): yield {'a': np.array([{'b': np.array([1, 2])}]), 'c': np.int64(3)}"
    (tmp_path / "mine.py").write_text(source)
    assert json.dumps(rows_of("a", loader=f"{tmp_path}/mine.py:load")) == '[{"a": [{"b": [1, 2]}], "c": 3}]'


def test_the_ages_task():
    train, heldout = ({row["prompt"][-1]["content"]: row["answer"] for row in rows_of(split)} for split in ages.SPLITS)
    assert (len(train), len(heldout), len(train | heldout)) == (400, 100, 500)
    assert all(f"{question.split()[-1][:-1]} is {age}." in question for question, age in (train | heldout).items())
