"""Files that are about to be changed and programs about to be started, most of which Python's audit events announce."""

from __future__ import annotations

import functools
import os
import sys
from collections.abc import Callable
from typing import Any
from weakref import WeakKeyDictionary

from crewledger.flows.engine.contact import callers, databases, native, reads
from crewledger.flows.engine.contact.facts import Contact
from crewledger.flows.engine.contact.noting import observe
from crewledger.flows.engine.scopes.run import live_runs
from crewledger.flows.engine.scopes.scope import Scope, current_scope

_WRITING = os.O_WRONLY | os.O_RDWR
_LISTINGS = frozenset({"os.listdir", "os.scandir"})
_CONSOLE = ("/dev/null", "/dev/tty", "/dev/stdout", "/dev/stderr")

#: The files that each call has made or rewritten. Moving or removing one of those is as safe as making it was.
_made: WeakKeyDictionary[Scope, set[str]] = WeakKeyDictionary()


def install() -> None:
    sys.addaudithook(_audit)
    databases.listeners.append(_statement)
    # These raise no audit event.
    for name in ("write", "writev", "pwrite", "pwritev", "sendfile"):
        if hasattr(os, name):
            setattr(os, name, _watching_descriptor(getattr(os, name)))


def is_console(descriptor: int) -> bool:
    for stream in (sys.stdout, sys.stderr):
        try:
            if stream.fileno() == descriptor:
                return True
        except (AttributeError, OSError, ValueError):
            continue
    return descriptor in (1, 2)


def _audit(event: str, details: tuple[Any, ...]) -> None:
    """Python calls this even for `id` and for each look at a frame, so it must return at once."""
    if event not in _WATCHED or not live_runs:
        return
    if event in _LISTINGS:
        reads.note_read(details[0] or ".", "listed")
    elif event == "open" and not details[2] & _WRITING:
        reads.note_read(details[0])
    elif event != "import":
        observe(functools.partial(_EVENTS[event], *details))
    elif details[1]:
        # Only the loading of an extension module names a file.
        observe(functools.partial(_EVENTS[event], *details), through_imports=True)


def _watching_descriptor(original: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(original)
    def write(*args: Any, **kwargs: Any) -> Any:
        observe(lambda: None if args and is_console(args[0]) else Contact("file", "write to an open descriptor"))
        return original(*args, **kwargs)

    return write


def _open(path: Any, _: Any, flags: int) -> Contact | None:
    if isinstance(path, int):
        # If this call opened the descriptor, that has already been noted as contact.
        return None if is_console(path) or _own_files() else Contact("file", "write to an open descriptor")
    if os.fsdecode(path) in _CONSOLE or _is_probe():
        return None
    reads.note_change(path)
    if flags & os.O_APPEND:
        return Contact("file", f"append to {_name(path)}")
    # tempfile opens a folder to get a file with no name.
    whole = bool(flags & (os.O_TRUNC | os.O_EXCL)) or os.path.isdir(path)
    if whole:
        # A factory that empties a file would undo what the job has written to it since.
        reads.note_read(path, "rewrote")
        _own_files().add(_name(path))
    return Contact("file", f"write {_name(path)}", safe=whole)


def _make_folder(path: Any, _: int, parent: int | None) -> Contact | None:
    if parent in (None, -1) and os.path.lexists(path):
        return None
    _own_files().add(_name(path))
    reads.note_change(path)
    return Contact("file", f"make the folder {_name(path)}", safe=True)


def _change(verb: str, path: Any, *rest: Any) -> Contact | None:
    if _is_probe():
        return None
    for each in (path, *rest[:1]):
        reads.note_change(each)
    return Contact("file", f"{verb} {_name(path)}", safe=_name(path) in _own_files())


def _connect(database: Any) -> Contact | None:
    name = databases.unwatched(database)
    return Contact("unknown", f"a connection to {name}") if name else None


def _statement(connection: databases.Connection | None, changes: bool) -> None:
    if connection and not changes:
        reads.note_read(connection.path)
    else:
        observe(functools.partial(_change_database, connection))


def _change_database(connection: databases.Connection | None) -> Contact:
    if connection is None:
        return Contact("unknown", "a SQLite connection")
    reads.note_change(connection.path)
    return Contact("database", f"change {connection.file}", safe=not connection.changed_data)


def _run(program: Any, *_: Any) -> Contact:
    return Contact("program", f"run {_name(program)}")


def _signal(process: int, number: int) -> Contact | None:
    return Contact("program", "signal a process") if number and process != os.getpid() else None


def _load(module: str, *_: Any) -> Contact | None:
    """The contact, if any, of loading an extension module. One that a harmless package loads does not count."""
    package = module.partition(".")[0]
    for_library = callers.is_beneath(tuple(f"{name}." for name in native.HARMLESS - {"sqlalchemy", "google"}))
    return native.verdict(package) if native.is_unknown(package) and not for_library else None


def _own_files() -> set[str]:
    scope = current_scope.get()
    return _made.setdefault(scope, set()) if scope else set()


def _name(path: Any) -> str:
    return "an open file" if isinstance(path, int) else os.path.basename(os.fsdecode(path).rstrip("/"))


def _is_probe() -> bool:
    """The first use of tempfile tries out its folder by writing a file there."""
    frame: Any = sys._getframe(1)
    while frame and frame.f_globals.get("__package__") == __package__:
        frame = frame.f_back
    return bool(frame and frame.f_code.co_name == "_get_default_tempdir")


_EVENTS: dict[str, Callable[..., Contact | None]] = {
    "open": _open,
    "os.mkdir": _make_folder,
    **dict.fromkeys(("os.remove", "os.rmdir"), functools.partial(_change, "remove")),
    "os.rename": functools.partial(_change, "move"),
    **dict.fromkeys(("os.link", "os.symlink"), functools.partial(_change, "link to")),
    **dict.fromkeys(
        ("os.truncate", "os.chmod", "os.chown", "os.utime", "os.setxattr", "os.removexattr"),
        functools.partial(_change, "change"),
    ),
    **dict.fromkeys(("subprocess.Popen", "os.exec", "os.posix_spawn"), _run),
    "os.system": lambda *_: Contact("program", "run a shell command"),
    **dict.fromkeys(("os.fork", "os.forkpty"), lambda: Contact("program", "fork a process")),
    **dict.fromkeys(("os.kill", "os.killpg"), _signal),
    "ctypes.dlsym": lambda *_: native.verdict("ctypes"),
    "sqlite3.connect": _connect,
    "import": _load,
}
_WATCHED = _LISTINGS.union(_EVENTS)
