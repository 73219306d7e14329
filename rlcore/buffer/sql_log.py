"""A store in two tables of a SQL database."""

import json
from collections.abc import Callable
from typing import TypeVar

import sqlalchemy as sql
from sqlalchemy.exc import DBAPIError, InterfaceError, OperationalError, SQLAlchemyError

from rlcore.buffer.log import HEADER, Encoders, check_format
from rlcore.buffer.records import Record, as_json
from rlcore.config.schema.experience import BufferConfig
from rlcore.core.errors import SourceFailed, UserError
from rlcore.core.stop import StopRequest
from rlcore.core.urls import Url
from rlcore.formats.database import cause_of, open_database, refusing_errors, sqlite_file
from rlcore.monitor.console import warn

Result = TypeVar("Result")
_KEY = "buffer.store"
_TABLES = sql.MetaData()
_NOTES = sql.Table(
    "rlcore_notes",
    _TABLES,
    sql.Column("key", sql.String(64), primary_key=True),
    sql.Column("record", sql.Text, nullable=False),
)
_GROUPS = sql.Table(
    "rlcore_groups",
    _TABLES,
    sql.Column("position", sql.BigInteger, primary_key=True, autoincrement=False),
    sql.Column("key", sql.String(64), nullable=False, unique=True),
    sql.Column("record", sql.Text, nullable=False),
)
_LAST = sql.select(sql.func.coalesce(sql.func.max(_GROUPS.c.position), 0))
_KEYS_PER_QUERY = 500  # databases limit a statement's parameters


class SqlLog:
    """Implements `rlcore.buffer.log.Log`. `stop` ends a wait between retries."""

    def __init__(self, url: Url, config: BufferConfig, stop: StopRequest) -> None:
        self._url, self._config, self._stop = url, config, stop
        self._database = open_database(url, _KEY)

    def open(self) -> Record | None:
        if (file := sqlite_file(self._url)) and not file.exists():  # connecting would make one
            return None
        with refusing_errors(self._url, _KEY), self._database.connect() as connection:
            header = self._noted(connection, HEADER) if sql.inspect(connection).has_table(_NOTES.name) else None
        if header is not None:
            check_format(header, self._url)
        return header

    def create(self, header: Record) -> Record:
        if file := sqlite_file(self._url):
            try:
                file.parent.mkdir(parents=True, exist_ok=True)
            except OSError as error:
                raise UserError(f"{_KEY}={self._url} cannot be used: {error.strerror}") from None
        with refusing_errors(self._url, _KEY):
            # Creating a table or the header fails if another process does it at the same moment. That can happen
            # once for each of them.
            for attempts_left in reversed(range(len(_TABLES.tables) + 2)):
                try:
                    _TABLES.create_all(self._database)
                    with self._database.begin() as connection:
                        header = self._set_default(connection, HEADER, header)
                    break
                except DBAPIError:
                    if not attempts_left:
                        raise
        check_format(header, self._url)
        return header

    def note(self, key: str, value: Record) -> Record:
        return self._transact(lambda connection: self._set_default(_locked(connection), key, value))

    def append(self, groups: Encoders) -> int:
        keys = list(groups)

        def append(connection: sql.Connection) -> int:
            last, known = _locked(connection).scalar(_LAST) or 0, dict[str, int]()
            for start in range(0, len(keys), _KEYS_PER_QUERY):
                wanted = _GROUPS.c.key.in_(keys[start : start + _KEYS_PER_QUERY])
                rows = connection.execute(sql.select(_GROUPS.c.key, _GROUPS.c.position).where(wanted))
                known |= {key: position for key, position in rows}
            new = dict(enumerate((key for key in keys if key not in known), start=last + 1))
            for position, key in new.items():
                connection.execute(
                    _GROUPS.insert(), {"position": position, "key": key, "record": groups[key]().decode()}
                )
            return max([*known.values(), *new])

        return self._transact(append)

    def read(self, after: int, limit: int) -> list[Record]:
        query = sql.select(_GROUPS.c.position, _GROUPS.c.record).where(_GROUPS.c.position > after)
        rows = self._transact(lambda connection: connection.execute(query.order_by("position").limit(limit)).all())
        for expected, (position, _) in enumerate(rows, start=after + 1):
            if position != expected:
                raise SourceFailed(f"{_KEY}={self._url} lacks group {expected}; rows may not be deleted from a store")
        return [self._parsed(text, f"group {position}") for position, text in rows]

    def count(self) -> int:
        return self._transact(lambda connection: connection.scalar(_LAST) or 0)

    def _noted(self, connection: sql.Connection, key: str) -> Record | None:
        text = connection.scalar(sql.select(_NOTES.c.record).where(_NOTES.c.key == key))
        return None if text is None else self._parsed(text, f"the note {key}")

    def _set_default(self, connection: sql.Connection, key: str, value: Record) -> Record:
        if (stored := self._noted(connection, key)) is None:
            connection.execute(_NOTES.insert(), {"key": key, "record": as_json(value).decode()})
        return value if stored is None else stored

    def _parsed(self, text: str, what: str) -> Record:
        try:
            return dict(json.loads(text))
        except (ValueError, TypeError):
            raise SourceFailed(f"{_KEY}={self._url}: {what} is not a JSON object") from None

    def _transact(self, work: Callable[[sql.Connection], Result]) -> Result:
        """Runs `work` in one transaction, and repeats it while the database is down or locked."""
        retries, seconds, done = self._config.retries, self._config.retry_seconds, 0
        while True:
            try:
                with self._database.begin() as connection:
                    return work(connection)
            except SQLAlchemyError as error:
                failure = f"{_KEY}={self._url} has failed: {cause_of(error)}"
                if not isinstance(error, OperationalError | InterfaceError):
                    raise SourceFailed(failure) from None
                if done == retries:
                    raise SourceFailed(f"{failure}\nIt did not recover within buffer.retries={retries}.") from None
            done += 1
            warn(f"{failure}; retry {done} of {retries} in {seconds:g} s")
            self._stop.sleep(seconds)


def _locked(connection: sql.Connection) -> sql.Connection:
    """Writers take turns until they commit. With a sequence, a reader could pass a position that commits late."""
    connection.execute(_NOTES.update().where(_NOTES.c.key == HEADER).values(record=_NOTES.c.record))
    return connection
