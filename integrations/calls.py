"""An agent library's model calls, tool calls and approvals, as the steps and waits of a run.

A library replays its loop from the top, and its parallel calls may then start in another order.
So a name is made from what the call is, and counts only calls that cannot be told apart.
"""

import hashlib
import json
import re
from collections import Counter
from collections.abc import Awaitable, Callable
from threading import Lock
from typing import Any
from weakref import WeakKeyDictionary

from ..actors import Run

# Room is left in an id's 256 characters for a digest and a count.
_LONGEST_NAME = 200

_uses: WeakKeyDictionary[Run, Counter[str]] = WeakKeyDictionary()
_uses_lock = Lock()


def fingerprint(*values: object) -> str:
    """A short digest of JSON values, the same in every process."""
    return hashlib.sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()[:10]


def next_name(run: Run, label: str) -> str:
    """A name that this attempt has not used: the label, then `label#2`, and so on."""
    stem = _stem(run, label)
    return _numbered(stem, _count_use(run, stem))


async def call_step(run: Run, name: str, function: Callable[[], Awaitable[object]]) -> Any:
    async def call() -> object:
        return await function()

    return await run.aio.step(name, call)


async def call_model(run: Run, label: str, function: Callable[[], Awaitable[object]]) -> Any:
    return await call_step(run, next_name(run, label), function)


def spend_tokens(run: Run, input_tokens: int, output_tokens: int) -> None:
    tokens = input_tokens + output_tokens
    if tokens:
        run.spend(tokens=tokens, input_tokens=input_tokens, output_tokens=output_tokens)


async def ask_approval(run: Run, label: str, tool: str, arguments: object) -> str | None:
    """Waits for a person. Returns None if they sent `true`, and else what to tell the model."""
    ask = {"tool": tool, "arguments": arguments, "answer": "true to approve, false or why not"}
    answer = await run.aio.wait(next_name(run, label), ask=ask)
    if answer is True:
        return None
    return "This tool call was not approved" + (f": {answer}" if isinstance(answer, str) else ".")


def _stem(run: Run, label: str) -> str:
    stem = re.sub(r"[^\w./:-]", "_", label)
    return stem if len(stem) <= _LONGEST_NAME else f"{stem[:_LONGEST_NAME]}-{fingerprint(label)}"


def _count_use(run: Run, stem: str) -> int:
    # A step that comes back from the log makes none of its inner calls, so they count apart.
    stem = f"{run.current_step}/{stem}"
    with _uses_lock:
        uses = _uses.setdefault(run, Counter())
        uses[stem] += 1
        return uses[stem]


def _numbered(stem: str, number: int) -> str:
    return stem if number == 1 else f"{stem}#{number}"
