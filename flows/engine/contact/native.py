"""Extension modules can reach the outside world unseen, so any that is not known counts as contact."""

from __future__ import annotations

import sys
from importlib.machinery import EXTENSION_SUFFIXES
from types import ModuleType

from crewledger.flows.engine.contact.facts import Contact

#: Packages whose native code does no outside I/O, or only through Python's files and sockets.
HARMLESS = frozenset(
    """
    numpy pandas scipy sklearn matplotlib contourpy kiwisolver PIL numexpr bottleneck
    pydantic pydantic_core jiter orjson ujson simplejson msgpack msgspec ormsgpack yaml _yaml ruamel _ruamel_yaml tomli
    rpds jsonschema_rs regex re2 rapidfuzz markupsafe charset_normalizer chardet lxml pendulum fastuuid uuid_utils
    tiktoken tokenizers sentencepiece google pypdfium2 pypdfium2_raw xxhash mmh3 pybase64 zstandard brotli _brotli lz4
    cryptography bcrypt nacl _cffi_backend wrapt greenlet psutil coverage hypothesis librt
    aiohttp multidict yarl frozenlist propcache httptools websockets tornado sqlalchemy
    """.split()  # noqa: SIM905
)
#: Packages whose native code does, and whose ways into it `drivers` watches.
WATCHED = frozenset({"psycopg", "psycopg_binary", "psycopg_c", "grpc"})
#: Extension modules that these packages load for their own use do not count against the user.
FRAMEWORK = frozenset({"crewai", "crewai_core", "crewledger"})
#: Code that uses one of these itself can do I/O through a C library, whatever has been loaded so far.
UNSEEN = frozenset({"ctypes", "_ctypes", "cffi", "OpenSSL", "shelve", "dbm", "_dbm", "_gdbm", "lxml", "pyarrow"})
_SUFFIXES = tuple(EXTENSION_SUFFIXES)


def verdict(module: str) -> Contact:
    return Contact("unknown", f"the native module {module}")


def is_unknown(package: str) -> bool:
    """Whether native code of this package would be neither harmless nor watched."""
    known = package in HARMLESS or package in WATCHED or package in FRAMEWORK or package in sys.stdlib_module_names
    # mypyc compiles plain Python.
    return not known and not package.endswith("__mypyc")


def behind(package: str) -> str | None:
    """An unknown native package that this one is, or has imported by way of any other unknown packages."""
    if package in UNSEEN:
        return package
    return _loaded.behind(package) if is_unknown(package) else None


class _Loaded:
    """The loaded modules of unknown packages. Looked at again only once something more has been imported."""

    def __init__(self) -> None:
        self._known: tuple[int, dict[str, list[ModuleType]], dict[str, str | None]] = (0, {}, {})

    def behind(self, package: str) -> str | None:
        if self._known[0] != len(sys.modules):
            by_package: dict[str, list[ModuleType]] = {}
            for name, module in (everything := sys.modules.copy()).items():
                if issubclass(type(module), ModuleType) and is_unknown(top := name.partition(".")[0]):
                    by_package.setdefault(top, []).append(module)
            self._known = len(everything), by_package, {}
        _, modules, answers = self._known
        if package not in answers:
            answers[package] = _search(package, modules)
        return answers[package]


def _search(start: str, modules: dict[str, list[ModuleType]]) -> str | None:
    queue = [start]
    for package in queue:
        namespaces = [namespace_of(module) for module in modules.get(package, ())]
        if any(str(namespace.get("__file__")).endswith(_SUFFIXES) for namespace in namespaces):
            return package
        used = {package_of(value) for namespace in namespaces for value in list(namespace.values())}
        queue += sorted(used.intersection(modules).difference(queue))
    return None


def namespace_of(value: object) -> dict[str, object]:
    """`vars`, without running any code of a lazy module or a proxy."""
    try:
        return object.__getattribute__(value, "__dict__")  # type: ignore[no-any-return]
    except (AttributeError, TypeError):
        return {}


def package_of(value: object) -> str:
    kind = type(value)
    if issubclass(kind, ModuleType):
        module = namespace_of(value).get("__name__")
    elif issubclass(kind, type) or kind.__name__.endswith(("function", "function_or_method")):
        module = getattr(value, "__module__", None)
    else:
        module = kind.__module__
    return module.partition(".")[0] if isinstance(module, str) else ""


_loaded = _Loaded()
