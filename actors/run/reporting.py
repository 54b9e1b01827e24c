"""An attempt's emits, notes and spending. Those outside steps are logged once in all."""

import threading
from collections import Counter
from collections.abc import Awaitable, Mapping

import msgspec

from ...eventlog.events import Spent
from ...eventlog.limits import check_amounts
from ...eventlog.payloads import digest
from ...projections.content.reports import PASSED_PREFIX, Report
from ..protocol.commands import Record
from ..runtime.callers import running_run
from .channel import NO_WAIT, Throttle
from .history import Lane
from .progress import current_lane
from .tries import Tries, Try, amounts_of


class Reporter:
    """With `is_adopted`, an earlier process made the start of this attempt's reports."""

    def __init__(self, tries: Tries, is_adopted: bool) -> None:
        self.stream = Throttle(tries.pacer.channel)
        self._tries = tries
        self._pacer = tries.pacer
        self._is_adopted = is_adopted
        self._passed = Counter[str]()

    def spend(self, amounts: Mapping[str, object]) -> None:
        checked, progress = check_amounts(amounts), self._pacer.progress
        with self._tries.lock:
            if (step := self._tries.enclosing()) is not None and step.is_running:
                for name, amount in checked.items():
                    step.spent[name] = step.spent.get(name, 0.0) + amount
                return
        if step is None and progress.has_ended and self._pacer.ending is None:
            raise progress.ended_error("spend()")
        content = digest(msgspec.msgpack.encode(checked))
        if checked and (event_id := self._event_id(step, "spent", content)) is not None:
            self.stream.put(Record(Spent(*self._pacer.whose, event_id, amounts_of(checked))))

    def report(self, report: Report) -> Awaitable[None]:
        """Send an emit or a note. One with no `event_id` gets one here."""
        step = self._tries.enclosing()
        if (self._pacer.ending is not None) if step is None else step.is_out_of_time:
            return NO_WAIT
        if report.key is not None:
            # For all steps that run, since a bare thread's context does not say which it is in.
            with self._tries.lock:
                for each in self._tries.running:
                    each.keys[report.key] = None
            if step is None and self._pacer.defers(report):  # It would start `each` work.
                return NO_WAIT
        elif report.facet == "partial" and step is not None:
            if step.is_abandoned:
                return NO_WAIT
            report = msgspec.structs.replace(report, key=step.name)
        if not report.event_id:
            if (event_id := self._event_id(step, report.facet, report.digest)) is None:
                return NO_WAIT
            report = msgspec.structs.replace(report, event_id=event_id)
        return self.stream.put(report)

    def _event_id(self, step: Try | None, facet: str, content: bytes | None) -> str | None:
        """Outside steps it follows from the content, or is None if the log is sure to have it."""
        pacer = self._pacer
        may_be_in_step = bool(self._tries.running) and running_run.get() is None
        if step is not None or may_be_in_step or self._is_adopted:
            return next(pacer.event_ids)
        stem = f"{PASSED_PREFIX}{facet[0]}{(content or b'').hex()[:16]}"
        with self._tries.lock:
            count = self._passed[stem] = self._passed[stem] + 1
        if pacer.ending is not None or pacer.has_passed(_outermost_lane()):
            return None
        return f"{stem}.{count}"


def _outermost_lane() -> Lane:
    """The main task of an `asyncio.run` acts for the thread that called that."""
    lane = current_lane()
    callbacks = getattr(lane, "_callbacks", None) or ()
    is_main = any(
        getattr(each, "__name__", "") == "_run_until_complete_cb" for each, _ in callbacks
    )
    return threading.get_ident() if is_main else lane
