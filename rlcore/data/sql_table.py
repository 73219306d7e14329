"""The rows of a table or view in a SQL database."""

from collections.abc import Iterator
from decimal import Decimal
from typing import Any

from rlcore.core.errors import UserError, suggest
from rlcore.core.urls import Url
from rlcore.data.json_files import WrittenFloat
from rlcore.data.tables import cell_value
from rlcore.formats.database import open_database, refusing_errors, sqlite_file


def read_sql_table(url: Url, name: str | None, key: str) -> Iterator[tuple[str, dict[str, Any]]]:
    """By the primary key, or else by all columns: a resumed run must get the rows in the same order."""
    import sqlalchemy as sql

    if (file := sqlite_file(url)) and not file.is_file():  # connecting would make one
        raise UserError(f"{key}.path={url}: there is no file {file}")
    with refusing_errors(url, f"{key}.path"), open_database(url, f"{key}.path").connect() as connection:
        inspector = sql.inspect(connection)
        schema, _, bare = (name or "").rpartition(".")
        if not name or not inspector.has_table(bare, schema or None):
            known = sorted([*inspector.get_table_names(), *inspector.get_view_names()])
            fault = f"has no table {name}" if name else f"needs {key}.table"
            raise UserError(f"{key}.path={url} {fault}; {suggest(bare, known) if known else 'it is empty'}")
        table = sql.Table(bare, sql.MetaData(), schema=schema or None, autoload_with=connection, resolve_fks=False)
        order: list[Any] = list(table.primary_key) or [sql.cast(column, sql.Text) for column in table.columns]
        # As the driver gives them: SQLite lets a column hold values of any type, whatever it declares.
        columns = [sql.type_coerce(each, sql.types.NullType()).label(each.name) for each in table.columns]
        rows = connection.execution_options(yield_per=256).execute(sql.select(*columns).order_by(*order))
        for number, row in enumerate(rows.mappings(), start=1):
            where = f"{url}, table {name}, row {number}"
            yield where, {str(column): _value(value, str(column), where) for column, value in row.items()}


def _value(value: Any, column: str, where: str) -> Any:
    if isinstance(value, Decimal):
        return WrittenFloat(str(value))
    if isinstance(value, bytes):  # how text with a NUL is kept where a text column refuses one
        value = value.decode(errors="surrogateescape")
    return cell_value(value, column, where) if isinstance(value, str) else value
