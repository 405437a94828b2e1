"""A job's inputs, from flags and JSON files."""

from __future__ import annotations

import difflib
import functools
import json
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

import click

from crewledger.flows.model.request import MAX_INPUT_BYTES, checked_input
from crewledger.server.cli.options import Callback

#: For a command that takes its inputs as flags of their own names.
FREE_FLAGS = {"ignore_unknown_options": True}
# Indentation, escapes and wide encodings make a file larger than the input that it holds.
_MAX_FILE_BYTES = 16 * MAX_INPUT_BYTES


def input_options(command: Callback) -> Callback:
    """Gives the command `crew_id`, if one was named, and `inputs`."""

    @click.argument("words", metavar="CREW_ID [--NAME VALUE]...", nargs=-1, type=click.UNPROCESSED)
    @click.option("--crew", "--crew-id", "crew_ids", multiple=True, hidden=True)
    @click.option(
        "--input",
        "--inputs",
        "-i",
        "given",
        multiple=True,
        metavar="INPUT",
        help="NAME=TEXT, NAME:=JSON, a JSON object, or a JSON file. Later ones win.",
    )
    @click.option(
        "--input-file",
        "--inputs-file",
        "files",
        multiple=True,
        metavar="FILE",
        help="A JSON file; - is standard input.",
    )
    @functools.wraps(command)
    def with_inputs(
        *, words: Sequence[str], crew_ids: Sequence[str], given: Sequence[str], files: Sequence[str], **others: Any
    ) -> Any:
        inputs: dict[str, Any] = {}
        for source in (*map(_from_file, files), *map(_from_option, given)):
            inputs |= source
        names = list(crew_ids)
        for word in _joined(words):
            if "=" in word:
                inputs |= _from_pair(word)
            else:
                names.append(word)
        if names[1:]:
            raise click.UsageError(
                f"unexpected argument {names[1]!r}; an input is --NAME VALUE, quoted if it has spaces"
            )
        return command(crew_id=names[0].strip() if names else None, inputs=checked_input(inputs), **others)

    return with_inputs


def parse_json(text: str | bytes, source: str) -> Any:
    try:
        return json.loads(text, object_pairs_hook=_without_repeats)
    except UnicodeError:
        raise click.UsageError(f"{source} is not UTF-8 or UTF-16 text; save it as UTF-8") from None
    except RecursionError:
        raise click.UsageError(f"{source} is nested too deeply") from None
    except ValueError as error:
        raise click.UsageError(f"{source} is not valid JSON: {error}") from None


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(members := dict(pairs)) < len(pairs):
        [(name, _)] = Counter(name for name, _ in pairs).most_common(1)
        raise ValueError(f"the key {name!r} appears more than once")
    return members


def _from_option(value: str) -> dict[str, Any]:
    if value.lstrip().startswith(("{", "[")):
        return _object(value, "--input")
    return _from_pair(value) if "=" in value else _from_file(value.removeprefix("@"))


def _from_pair(pair: str) -> dict[str, Any]:
    name, _, value = pair.partition("=")
    if not name.removesuffix(":"):
        raise click.UsageError(f"the input {pair!r} has no name; write NAME=TEXT")
    return {name[:-1]: parse_json(value, f"the input {name[:-1]}")} if name.endswith(":") else {name: value}


def _from_file(path: str) -> dict[str, Any]:
    try:
        with click.open_file(path, "rb") as file:
            content = file.read(_MAX_FILE_BYTES + 1)
    except OSError as error:
        raise click.UsageError(f"cannot read the inputs file {path}: {error.strerror}") from None
    if len(content) > _MAX_FILE_BYTES:
        raise click.UsageError(f"{path} is too large; the limit on inputs is {MAX_INPUT_BYTES} bytes of UTF-8 JSON")
    return _object(content, "standard input" if path == "-" else path)


def _object(text: str | bytes, source: str) -> dict[str, Any]:
    if not isinstance(value := parse_json(text, source), dict):
        raise click.UsageError(f"{source} must hold a JSON object of inputs, not a {type(value).__name__}")
    return value


def _joined(words: Sequence[str]) -> Iterator[str]:
    """Turn each `--some-name value` into `some_name=value`."""
    known = [flag for parameter in click.get_current_context().command.params for flag in parameter.opts]
    rest = iter(words)
    for word in rest:
        if not word.startswith("-"):
            yield word
            continue
        flag, equals, value = word.partition("=")
        # A mistyped --action-id taken for an input would start the same work twice.
        if close := difflib.get_close_matches(flag, known, 1, 0.85):
            raise click.UsageError(f"no such option {flag}; write {close[0]}, or --input {flag.lstrip('-')}=VALUE")
        if not flag.startswith("--") or (not equals and (value := next(rest, "--")).startswith("--")):
            raise click.UsageError(f"no such option {flag}; as an input it needs a value: --NAME VALUE")
        yield f"{flag[2:].replace('-', '_')}={value}"
