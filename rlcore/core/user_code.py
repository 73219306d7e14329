"""Loading a function that the recipe names as `file.py:function` or `package.module:function`, or that a program
has passed."""

import importlib
import importlib.util
import inspect
import io
import pickle
import re
import socket
import sys
import sysconfig
import traceback
import zlib
from collections.abc import Callable
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Any, cast

from rlcore.core.code_snapshot import CodeSnapshot, loader_for, source_of
from rlcore.core.errors import UserError, suggest
from rlcore.core.files import expanded
from rlcore.core.function_objects import KEYWORDS, OBJECT, Passed, Pickled

_LIBRARY = sysconfig.get_path("stdlib")
_refusal: str | None = None
# Where another process finds the user's classes: the file of each module that has a made-up name, and the folders.
_class_files: dict[str, Path] = {}
_class_folders: list[Path] = []


def refuse_users_code(reason: str) -> None:
    """For the rest of this process's life."""
    global _refusal
    _refusal = reason


def resolve_reference(reference: str) -> str:
    """The form that means the same from any working folder."""
    source, _, name = reference.rpartition(":")
    return f"{expanded(source).absolute()}:{name}" if source.endswith(".py") else reference


def modules_of(reference: str) -> list[str]:
    """The user's files and modules that loading it imports first, as a `CodeSnapshot` takes them."""
    if isinstance(reference, Pickled):
        return reference.modules
    source = reference.rpartition(":")[0]
    return [] if source in ("", OBJECT) else [source]


def load_function(
    reference: str, key: str, folder: Path | None = None, loaded: dict[str, ModuleType] | None = None
) -> Callable[..., Any]:
    """A package is also looked for in `folder`, or else in the working folder. A file in `loaded` is not rerun."""
    modules = {} if loaded is None else loaded

    def import_source(source: str) -> ModuleType:
        if source not in modules:
            modules[source] = _import_file(Path(source)) if source.endswith(".py") else _import_module(source, folder)
        return modules[source]

    return _load(reference, key, import_source)


def _load(reference: str, key: str, import_source: Callable[[str], ModuleType]) -> Callable[..., Any]:
    source, _, name = reference.rpartition(":")
    if _refusal:
        raise UserError(f"{key}={reference}: {_refusal}")
    if isinstance(reference, Passed):
        return reference.function
    if isinstance(reference, Pickled):
        return _copy_in(reference, key)
    if source == OBJECT:
        place = next((f"as `{word}=`" for word, own in KEYWORDS.items() if own == key), "in the overrides")
        raise UserError(
            f"{key}={reference} was a Python object, which a recipe's file cannot hold; in Python, pass it again "
            f"{place}; on the command line, set {key}=file.py:function"
        )
    if not source:
        raise UserError(f"{key}={reference} must be file.py:function or package.module:function")
    if source.endswith(".py") and not (Path(source).is_file() or loader_for(name, Path(source))):
        raise UserError(f"{key}: there is no file {source}")
    try:
        module = import_source(source)
    except (Exception, SystemExit) as error:
        raise UserError(f"{key}: importing {source} failed:\n{users_traceback(error)}") from None
    function: Callable[..., Any] | None = getattr(module, name, None)
    if not callable(function):
        known = [name for name, value in vars(module).items() if callable(value) and not name.startswith("_")]
        raise UserError(f"{key}: {source} has no function {name!r}; {suggest(name, known)}")
    return function


def _copy_in(reference: Pickled, key: str) -> Callable[..., Any]:
    for folder in reference.own_folders:
        _search_also(Path(folder))
    sys.path += [folder for folder in reference.library_folders if folder not in sys.path]
    try:
        return cast(Callable[..., Any], reference.function)
    except (Exception, SystemExit) as error:
        where = socket.gethostname()
        raise UserError(f"{key}={reference} cannot be unpickled on {where}:\n{users_traceback(error)}") from None


def load_function_with_classes(reference: str, key: str) -> Callable[..., Any]:
    """For a function whose results may hold classes of the user's own, which `reduced_with_classes` can then send.

    pickle finds a class by its module's name, so each version of a file runs once, under a name that nothing replaces.
    """
    source = reference.rpartition(":")[0]
    is_file = source.endswith(".py")
    if (folder := Path(source).absolute().parent if is_file else Path.cwd()) not in _class_folders:
        _class_folders.append(folder)
    return _load(reference, key, _import_once if is_file else partial(_import_module, folder=folder))


def reduced_with_classes(value: object, code: CodeSnapshot) -> tuple[Any, ...]:
    """`__reduce__` for a dataclass that goes to a process which has not imported the user's files."""
    fields = pickle.dumps(vars(value), pickle.HIGHEST_PROTOCOL)
    return _unpickled, (type(value), fields, code, dict(_class_files), list(_class_folders))


def _unpickled(kind: type, fields: bytes, code: CodeSnapshot, files: dict[str, Path], folders: list[Path]) -> Any:
    class Unpickler(pickle.Unpickler):
        """It imports only the files that the value has a class from."""

        def find_class(self, module: str, name: str) -> Any:
            if module not in sys.modules and not module.startswith("rlcore."):
                try:
                    _import_for_class(module, files, folders)
                except Exception as error:
                    raise UserError(
                        f"the node {socket.gethostname()} cannot import {files.get(module, module)} for its {name}; "
                        f"install that module's imports on every node:\n{users_traceback(error)}"
                    ) from None
            return super().find_class(module, name)

    code.use()
    return kind(**Unpickler(io.BytesIO(fields)).load())


def _import_for_class(module: str, files: dict[str, Path], folders: list[Path]) -> None:
    for folder in folders:
        _search_also(folder)
    if module in files:
        _import_file(files[module], module)
    else:
        importlib.import_module(module)


def users_traceback(error: BaseException) -> str:
    """The traceback without the frames of rlcore, the import system and the event loop."""
    summary = traceback.TracebackException.from_exception(error)
    hidden = (f"{Path(__file__).parents[1]}/", "<frozen", *(f"{_LIBRARY}/{name}/" for name in ("importlib", "asyncio")))
    summary.stack[:] = [frame for frame in summary.stack if not frame.filename.startswith(hidden)]
    return "".join(summary.format()).rstrip()


def _import_once(source: str) -> ModuleType:
    file = Path(source).absolute()
    version = zlib.crc32(bytes(file) + source_of(file))
    name = re.sub(r"\W", "_", f"rlcore_user_{file.stem}_{version:08x}")
    _class_files[name] = file
    return sys.modules.get(name) or _import_file(file, name)


def _import_file(file: Path, name: str | None = None) -> ModuleType:
    _search_also(file.parent)
    # Under a name of its own, a file called math.py does not replace that module.
    name = name or f"rlcore_user_{file.stem}"
    spec = importlib.util.spec_from_file_location(name, file, loader=loader_for(name, file))
    assert spec and spec.loader
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    try:
        spec.loader.exec_module(module)
    except BaseException:
        del sys.modules[name]
        raise
    return module


def _import_module(name: str, folder: Path | None) -> ModuleType:
    _search_also(folder or Path.cwd())
    return importlib.import_module(name)


def _search_also(folder: Path) -> None:
    """The user's modules come after the standard library's, and before installed packages."""
    installed = sysconfig.get_path("purelib")
    if str(folder) not in sys.path:
        sys.path.insert(sys.path.index(installed) if installed in sys.path else len(sys.path), str(folder))


def signature_of(function: Callable[..., Any]) -> inspect.Signature:
    """A PyTorch module takes any arguments, and passes them on to its `forward`."""
    torch = sys.modules.get("torch")
    return inspect.signature(function.forward if torch and isinstance(function, torch.nn.Module) else function)
