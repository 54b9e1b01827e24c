"""An attempt's emits, notes and spending. Those outside steps are logged once in all."""

from collections import Counter
from collections.abc import Awaitable, Mapping
from functools import partial

import msgspec

from ...eventlog.events import PASSED_PREFIX, Facet, Spent
from ...eventlog.limits import check_amounts, check_optional_id, invalid
from ...eventlog.payloads import digest, encode_value
from ...projections.content.reports import encode_report
from ..protocol.commands import Append
from ..runtime.callers import running_run
from .activity import outermost_lane
from .channel import NO_WAIT, Throttle
from .steps import Steps, amounts_of
from .text import HeldText
from .turns import Try


class Reporter:
    """With `is_adopted`, an earlier process made the start of this attempt's reports.

    A step that may wait is run again as an agent is, so its own reports count as outside steps.
    """

    def __init__(self, steps: Steps, is_adopted: bool) -> None:
        self.stream = Throttle(steps.pacer.channel)
        self._steps, self._pacer, self._progress = steps, steps.pacer, steps.progress
        self._is_adopted = is_adopted
        self._passed = Counter[tuple[Try | None, str]]()

    def spend(self, amounts: Mapping[str, object]) -> None:
        checked, progress = check_amounts(amounts), self._progress
        with self._pacer.lock:
            if (step := self._steps.enclosing()) in self._steps.running and not step.may_wait:
                for name, amount in checked.items():
                    step.spent[name] = step.spent.get(name, 0.0) + amount
                return
        if step is None and progress.has_ended and progress.ending is None:
            raise progress.refusal("spend()")
        content = digest(msgspec.msgpack.encode(checked))
        if checked and (event_id := self._event_id(step, "spent", content)) is not None:
            self.stream.put(Append(Spent(*progress.whose, event_id, amounts_of(checked))))

    def stream_text(self, text: object) -> Awaitable[None]:
        """Outside steps nothing is joined, since each attempt must emit the same pieces."""
        if not isinstance(text, str):
            raise invalid("the streamed text", text, "a str. Use run.emit for other values")
        encode_value(text, "the streamed text")
        with self._pacer.lock:  # So that nothing is held once the step has ended.
            if (step := self._steps.enclosing()) in self._steps.running and not step.may_wait:
                step.text = step.text or HeldText(partial(self._send_joined, step))
                if step.text.takes(text.encode()):
                    return NO_WAIT
        return self.report("partial", text)

    def _send_joined(self, step: Try, text: str) -> None:
        if step.state not in ("out_of_time", "abandoned"):
            report = encode_report(next(self._progress.event_ids), "partial", text)
            self._pacer.channel.send(msgspec.structs.replace(report, key=step.name))

    def report(
        self, facet: Facet, value: object, key: str | None = None, event_id: str | None = None
    ) -> Awaitable[None]:
        """Send an emit or a note. One with no `event_id` gets one here."""
        step, pacer, work_id = self._steps.enclosing(), self._pacer, self._progress.whose[0]
        event_id = check_optional_id(event_id, "the event id") if key is None else f"key:{key}"
        what = f"the value that {work_id!r} emitted"
        what = f"the note of {work_id!r}" if facet == "noted" else what
        report = encode_report(event_id or "", facet, value, key, what)
        is_outside, around = step is None or step.may_wait, step
        while around is not None:
            if around.text is not None:
                around.text.flush()
            around = around.outer
        if (is_outside and self._progress.ending) or (step and step.state == "out_of_time"):
            return NO_WAIT
        if key is not None:
            with pacer.lock:
                # For all steps that run, since a bare thread's context does not say which it is in.
                for each in self._steps.running:
                    each.keys[key] = None
                if step is None and pacer.top.history.head is not None:
                    pacer.deferred.append(report)  # It would start `each` work.
                    return NO_WAIT
                if step is None:
                    pacer.send_deferred()
        elif facet == "partial" and step is not None and not is_outside:
            if step.state == "abandoned":
                return NO_WAIT
            report = msgspec.structs.replace(report, key=step.name)
        if not event_id:
            if (event_id := self._event_id(step, facet, report.digest)) is None:
                return NO_WAIT
            report = msgspec.structs.replace(report, event_id=event_id)
        return self.stream.put(report)

    def _event_id(self, step: Try | None, facet: str, content: bytes | None) -> str | None:
        """Outside steps it follows from the content, or is None if the log is sure to have it."""
        pacer, top = self._pacer, self._pacer.top
        may_be_in_step = bool(self._steps.running) and running_run.get() is None
        if (step is not None and not step.may_wait) or may_be_in_step or self._is_adopted:
            return next(self._progress.event_ids)
        if step is not None:
            content = digest(step.name.encode() + (content or b""))
        stem = f"{PASSED_PREFIX}{facet[0]}{(content or b'').hex()[:16]}"
        with pacer.lock:
            count = self._passed[step, stem] = self._passed[step, stem] + 1
            is_alone = outermost_lane() == top.lane and not pacer.turns.queued
            has_passed = is_alone and top.history.has_more_to_retrace()
        return None if has_passed or self._progress.ending else f"{stem}.{count}"
