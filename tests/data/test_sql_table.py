import pytest
import sqlalchemy as sql

from rlcore.config.schema.tasks import DataConfig
from rlcore.core.errors import UserError
from rlcore.core.urls import Url
from rlcore.data.sources import read_rows
from tests.support.runs import read_jsonl, results_of, train_in_pool

CHAT = [{"role": "user", "content": "价格 \0 'x'"}]


@pytest.fixture(params=["sqlite", "postgres"])
def url(request, tmp_path):
    return (
        f"sqlite:///{tmp_path}/a.db"
        if request.param == "sqlite"
        else request.getfixturevalue("postgres").new_database()
    )


def create(url, name, rows, *columns):
    table = sql.Table(name, sql.MetaData(), *columns)
    with sql.create_engine(url, poolclass=sql.NullPool).begin() as connection:
        table.create(connection)
        connection.execute(table.insert(), rows)


def rows_of(url, table):
    return [row for _, row in read_rows(DataConfig(path=Url.of(url), table=table), "data")]


def test_rows_keep_their_values_and_a_fixed_order(url):
    rows = [{"prompt": CHAT, "answer": answer, "level": 2} for answer in ("1.50", "007", None)]
    columns = sql.Column("prompt", sql.JSON), sql.Column("answer", sql.Text), sql.Column("level", sql.Integer)
    create(url, name := 'my "rows"; --', rows, *columns)
    assert [row for row in rows_of(url, name) if row["answer"]] == [rows[1], rows[0]] and rows[2] in rows_of(url, name)


def test_mistakes_are_named(url, tmp_path):
    create(url, "pairs", [{"a": 1}], sql.Column("a", sql.Integer))
    for place, table, message in [
        (url, "pair", "has no table pair; did you mean pairs"),
        (url, None, "needs data.table; choose from: pairs"),
        (f"sqlite:///{tmp_path}/none.db", "pairs", "there is no file"),
    ]:
        with pytest.raises(UserError, match=message):
            rows_of(place, table)
    assert not (tmp_path / "none.db").exists()


def test_sft_and_dpo_train_as_from_a_file(cpu_ranks, supervised_recipe, url, tmp_path):
    rows = read_jsonl(supervised_recipe.parent / "train.jsonl")
    columns = [sql.Column("id", sql.Integer, primary_key=True), *(sql.Column(name, sql.Text) for name in rows[0])]
    create(url, "rows", [row | {"id": 5 * number + 5} for number, row in enumerate(rows)][::-1], *columns)
    settings = "algorithm.name=dpo sft.steps=1 train.steps=2 eval.sets={}"
    from_file = train_in_pool(cpu_ranks(1), supervised_recipe, tmp_path / "a", settings)
    run = train_in_pool(cpu_ranks(1), supervised_recipe, tmp_path / "b", f"{settings} data.path={url} data.table=rows")
    assert results_of(run) == results_of(from_file)
    assert not [file for file in run.rglob("*") if file.is_file() and b"hunter2" in file.read_bytes()]
