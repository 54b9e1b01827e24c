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
        self._classes = _install_old_modules()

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
def _install_old_modules() -> ModuleType:
    """Give pickle the old names to find."""
    messages, reports = ModuleType(_MESSAGES), ModuleType(_REPORTS)
    vars(messages)["AttemptKey"] = m.AttemptKey
    for name, fields in _ORDERS.values():
        vars(messages)[name] = msgspec.defstruct(name, fields, module=_MESSAGES)
    vars(reports)["Report"] = msgspec.defstruct("Report", _REPORT_FIELDS, module=_REPORTS)
    sys.modules.update({_MESSAGES: messages, _REPORTS: reports})
    return messages
