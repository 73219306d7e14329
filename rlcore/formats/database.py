"""Reaching a SQL database through SQLAlchemy, which is imported only then."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rlcore.core.errors import UserError, first_line
from rlcore.core.files import expanded
from rlcore.core.urls import Url

if TYPE_CHECKING:
    from sqlalchemy import Engine

_SQLITE = "sqlite:///"
# Without these, a server that has vanished or a lock that is never freed would hold the run up for hours.
_TIME_LIMITS: dict[str, dict[str, Any]] = {
    "sqlite": {"timeout": 30},
    "psycopg": {"connect_timeout": 10, "keepalives_idle": 30, "keepalives_interval": 10, "tcp_user_timeout": 60_000},
}


def sqlite_file(url: str) -> Path | None:
    name = url.removeprefix(_SQLITE).partition("?")[0]
    return expanded(name).absolute() if url.startswith(_SQLITE) and name not in ("", ":memory:") else None


def resolve_url(url: Url) -> Url:
    """The form that means the same from any working folder."""
    file, (_, mark, query) = sqlite_file(url), url.partition("?")
    return Url.of(f"{_SQLITE}{file}{mark}{query}") if file else url


def open_database(url: Url, key: str) -> "Engine":
    """It connects only when it is used, and anew each time, so no connection can go stale."""
    from sqlalchemy import NullPool, create_engine, make_url
    from sqlalchemy.exc import ArgumentError

    if url.startswith("sqlite:") and not sqlite_file(url):
        raise UserError(f"{key}={url} names no file; write sqlite:///relative.db or sqlite:////absolute.db")
    try:
        parts = make_url(url.replace("postgres://", "postgresql://", 1)).set(password=url.password)
        parts = parts.update_query_dict(url.hidden_query)
        limits = _TIME_LIMITS.get(parts.get_backend_name()) or _TIME_LIMITS.get(parts.get_driver_name(), {})
        limits = {name: value for name, value in limits.items() if name not in parts.query}
        return create_engine(parts, poolclass=NullPool, hide_parameters=True, connect_args=limits)
    except ImportError as error:
        package = '"psycopg[binary]"' if error.name == "psycopg" else "its driver"
        raise UserError(f"{key}={url} needs the module {error.name}; pip install {package}") from None
    except (ArgumentError, ValueError) as error:
        form = "sqlite:///FILE or postgresql://USER:PASSWORD@HOST/DATABASE"
        raise UserError(f"{key}={url} is not a database URL such as {form}: {first_line(error)}") from None


def cause_of(error: Exception) -> str:
    """The driver's own words, without the statement."""
    return first_line(getattr(error, "orig", None) or error)


@contextmanager
def refusing_errors(url: Url, key: str) -> Iterator[None]:
    from sqlalchemy.exc import SQLAlchemyError

    try:
        yield
    except SQLAlchemyError as error:
        raise UserError(f"{key}={url} cannot be used: {cause_of(error)}") from None
