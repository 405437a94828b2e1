"""A command-line flag for each setting. A flag that is given wins over its variable."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable
from typing import Any, TypeVar

import click
from pydantic import ValidationError, create_model
from pydantic_settings import BaseSettings

from crewledger.server.settings.fields import PREFIX, BadSetting, GivenSettings

Command = TypeVar("Command", bound=Callable[..., Any])
Model = TypeVar("Model", bound=BaseSettings)

_FIELDS = GivenSettings.model_fields
_MARKDOWN = re.compile(r"[`\[]|\]\(.*?\)")


def setting_option(name: str) -> Callable[[Command], Command]:
    """Gives the command one setting, as an argument of that name. A fault in any other does not concern it."""

    def read(_context: click.Context, _option: click.Parameter, flag: Any) -> Any:
        field: Any = {name: (_FIELDS[name].annotation, _FIELDS[name])}
        model = create_model(name, __base__=BaseSettings, __config__=GivenSettings.model_config, **field)
        return getattr(_read(model, {name: flag}), name)

    return _option(name, callback=read)


def server_options(
    *, default_host: str = "127.0.0.1", tolerant: bool = False, **fixed: Any
) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Gives the command `given`, which holds every setting. Those in `fixed` are accepted and ignored.

    A `tolerant` command gets the default in place of each bad setting, and the list of those as `faults`.
    """

    def decorate(command: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(command)
        def with_settings(**arguments: Any) -> Any:
            flags = {name: arguments.pop(name) for name in _FIELDS}
            given = _read_past(arguments.setdefault("faults", []), flags) if tolerant else _read(GivenSettings, flags)
            defaults = {} if "host" in given.model_fields_set else {"host": default_host}
            return command(given=given.model_copy(update=defaults | fixed), **arguments)

        for name in reversed(_FIELDS):
            _option(name, default_host if name == "host" else None, hidden=name in fixed)(with_settings)
        return with_settings

    return decorate


def shown_default(default: Any) -> str:
    if isinstance(default, bool):
        return "on" if default else "off"
    return ",".join(default) if isinstance(default, tuple) else "" if default is None else str(default)


def _option(name: str, default: Any = None, **options: Any) -> Callable[[Command], Command]:
    field, flag = _FIELDS[name], name.replace("_", "-")
    shown = shown_default(default or field.default)
    text = f"{_MARKDOWN.sub('', field.description or '')}.  [{field.alias}{shown and f'; default: {shown}'}]"
    if field.annotation is bool:
        return click.option(f"--{flag}/--no-{flag}", default=None, help=text, **options)
    if name.endswith(("_dir", "_file")):
        return click.option(f"--{flag}", type=click.Path(), help=text, **options)
    return click.option(
        f"--{flag}", metavar="NUMBER" if field.annotation in (int, float) else None, help=text, **options
    )


def _read_past(faults: list[BadSetting], flags: dict[str, Any]) -> GivenSettings:
    while True:
        defaults = {fault.name: _FIELDS[fault.name].default for fault in faults}
        try:
            return _read(GivenSettings, flags, defaults)
        except BadSetting as fault:
            if fault.name in defaults:
                raise
            faults.append(fault)


def _read(model: type[Model], flags: dict[str, Any], overrides: dict[str, Any] | None = None) -> Model:
    given = {name: value for name, value in flags.items() if value is not None} | (overrides or {})
    try:
        return model(**{PREFIX + name.upper(): value for name, value in given.items()})
    except ValidationError as refusal:
        error = refusal.errors()[0]
        name, problem = str(error["loc"][0]).removeprefix(PREFIX), error["msg"].removeprefix("Value error, ")
        value = repr(error["input"]) if _FIELDS[name.lower()].repr else "unusable"
        raise BadSetting(name, f"is {value}: {problem[0].lower()}{problem[1:]}") from None
