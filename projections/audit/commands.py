"""Shell commands for a person to copy, in which every id stays one literal argument."""

import os
import shlex

from ...eventlog.jsonlines import UNSAFE_CHARACTERS


def shell_command(verb: str, log: str, graph_id: str, *arguments: str, flags: str = "") -> str:
    """`graphfold VERB LOG --graph G ARGUMENTS`. `flags` is our own text, and is not quoted."""
    graph = [f"--graph={graph_id}"] if graph_id.startswith("-") else ["--graph", graph_id]
    if any(argument.startswith("-") for argument in arguments):
        words = [verb, *map(_quote, [log, *graph]), flags, "--", *map(_quote, arguments)]
    else:
        words = [verb, *map(_quote, [log, *graph, *arguments]), flags]
    return " ".join(["graphfold", *filter(None, words)])


def _quote(word: str) -> str:
    """A character that is printed as an escape is given as bytes, which a shell reads back."""
    if not UNSAFE_CHARACTERS.search(word):
        return shlex.quote(word)
    escaped = word.replace("\\", "\\\\").replace("'", "\\'")
    return f"$'{UNSAFE_CHARACTERS.sub(lambda found: _as_bytes(found[0]), escaped)}'"


def _as_bytes(character: str) -> str:
    return "".join(f"\\{byte:03o}" for byte in os.fsencode(character))
