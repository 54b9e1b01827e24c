"""Shell commands for a person to copy, in which every id stays one literal argument."""

import os
import shlex
from collections.abc import Mapping
from typing import NamedTuple

from ...eventlog.jsonlines import UNSAFE_CHARACTERS


class Advice(NamedTuple):
    """A command without its log and graph. `when` says when to choose it, unless that is plain."""

    verb: str
    arguments: tuple[str, ...] = ()
    options: Mapping[str, str] | None = None
    when: str = ""


def shell_command(
    verb: str,
    log: str,
    graph_id: str,
    *arguments: str,
    options: Mapping[str, str | None] | None = None,
) -> str:
    """`graphfold VERB LOG --graph G ARGUMENTS OPTIONS`. An option with None takes no value."""
    start = ["graphfold", verb, log, *_option("--graph", graph_id)]
    rest = [word for pair in (options or {}).items() for word in _option(*pair)]
    if any(argument.startswith("-") for argument in arguments):
        return " ".join(map(_quote, [*start, *rest, "--", *arguments]))
    return " ".join(map(_quote, [*start, *arguments, *rest]))


def _option(name: str, value: str | None) -> list[str]:
    if value is None:
        return [name]
    return [f"{name}={value}"] if value.startswith("-") else [name, value]


def _quote(word: str) -> str:
    """A character that is printed as an escape is given as bytes, which a shell reads back."""
    if not UNSAFE_CHARACTERS.search(word):
        return shlex.quote(word)
    escaped = word.replace("\\", "\\\\").replace("'", "\\'")
    return f"$'{UNSAFE_CHARACTERS.sub(lambda found: _as_bytes(found[0]), escaped)}'"


def _as_bytes(character: str) -> str:
    return "".join(f"\\{byte:03o}" for byte in os.fsencode(character))
