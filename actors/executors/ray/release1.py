"""Talking to an owner that a release 1 host left on the cluster, to adopt its runs.

It exchanges pickled classes, under module names that no longer exist. Its runs only report: they
have no steps, and so ask for nothing.
"""

import sys
from functools import cache
from types import ModuleType
from typing import Any

import msgspec

from ....projections.content.reports import Report
from . import messages as m

NAME_PREFIX = "keeper-"

_MESSAGES = "graphfold.actors.executors.ray_messages"
_REPORTS = "graphfold.projections.admission.runtime"
_OWNER = "graphfold.actors.executors.ray_keeper"
_OWNER_METHODS = """
    __init__ obey news find holdings begin await_stop report
    _start _watch _halt _end _announce _next_page _drop_if_done _exit_if_done
"""
_REPORT_FIELDS = ("event_id", "facet", "payload", "digest", "size", "key", "fatal", "retry_after")
# Each order's name then, and its fields.
_ORDERS: dict[str, tuple[str, tuple[str, ...]]] = {
    "follow": ("Follow", ("key",)),
    "stop": ("Halt", ("key", "kill_after")),
    "release": ("Release", ("key",)),
    "retire": ("Retire", ()),
    "leave": ("Leave", ()),
}


class Release1Protocol:
    apply_method = "obey"
    page_method = "news"

    def __init__(self) -> None:
        self._classes = install_old_modules()

    def encode(self, orders: list[m.Order]) -> object:
        # Its owner knows none of our classes, so a key goes as a plain tuple.
        rows: list[list[Any]] = msgspec.to_builtins(orders)
        return [
            getattr(self._classes, _ORDERS[tag][0])(*map(tuple, fields[:1]), *fields[1:])
            for tag, *fields in rows
        ]

    def decode(self, page: Any) -> m.Page:
        return [(key, 0, _pack(report)) for key, report in page]


def _pack(report: Any) -> m.Packed:
    if report.facet == "cancelled":
        return m.INTERRUPTED
    return m.pack(Report(**msgspec.structs.asdict(report)))


@cache
def install_old_modules() -> ModuleType:
    """Give pickle the old names to find. Ray unpickles an actor's class to make a handle on it."""

    async def remote_method(self: object, *args: object, **kwargs: object) -> None:
        """Only its signature is used here."""

    messages, reports, owner = modules = [*map(ModuleType, (_MESSAGES, _REPORTS, _OWNER))]
    for name, fields in _ORDERS.values():
        vars(messages)[name] = msgspec.defstruct(name, fields, module=_MESSAGES)
    vars(messages).update(AttemptKey=m.AttemptKey, RemoteAgent=m.RemoteAgent, Start=m.Start)
    vars(reports)["Report"] = msgspec.defstruct("Report", _REPORT_FIELDS, module=_REPORTS)
    stand_in = type("Keeper", (), dict.fromkeys(_OWNER_METHODS.split(), remote_method))
    vars(owner).update(Keeper=stand_in, _Attempt=object, _Host=object)
    sys.modules.update({module.__name__: module for module in modules})
    return messages
