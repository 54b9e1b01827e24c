"""What a run finds again by counting its calls: `@step`, `receive` and `patched`."""

import math
from collections.abc import Callable

import msgspec

from ...eventlog.events import Patched
from ...eventlog.limits import check_id
from ...eventlog.payloads import digest
from ..protocol.commands import Append
from .activity import current_lane, outermost_lane
from .steps import Steps


def next_name(steps: Steps, stem: str, tell_apart: Callable[[], object] = tuple) -> str:
    """Other tasks and threads than the agent's own have no fixed order, and are counted apart."""
    scope = steps.scope_in(steps.enclosing(), stem)
    stem += "#"
    if scope.lane not in (current_lane(), outermost_lane()):
        stem += digest(msgspec.json.encode(tell_apart(), order="sorted")).hex()[:12] + "."
    with steps.pacer.lock:
        count = scope.counts["name", stem] = scope.counts["name", stem] + 1
    return f"{stem}{count}"


def patched(steps: Steps, name: str) -> bool:
    outer, pacer = steps.enclosing(), steps.pacer
    name = steps.full_name(outer, check_id(name, "the patch's name"))
    scope = steps.scope_in(outer, name)
    with pacer.lock:
        call = scope.counts["patch", name] = scope.counts["patch", name] + 1
        if (known := scope.past.journal.patches.get(name)) is not None:
            return call >= known[1]
        if name not in steps.patched and scope.history.is_past_all():
            steps.patched[name] = call
            if steps.progress.ending is None:
                pacer.channel.send(Append(Patched(*steps.whose, name, call)))
        return call >= steps.patched.get(name, math.inf)
