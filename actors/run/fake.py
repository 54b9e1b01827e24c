"""An attempt with no log behind it, for `Run.fake`."""

import itertools
import threading
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import msgspec

from ...eventlog.errors import GraphError
from ...eventlog.events import CancelRaised, StepEnded
from ...eventlog.payloads import decode_value, encode_value
from ...projections.content.handoff import render_scheduled_work_prompt
from ...projections.content.journal import Recorded
from ...projections.state.nodes import Journal
from ..protocol.commands import Append, BeginStep, OpenWait
from ..protocol.run_messages import ReadSteps, Request, Watch
from .attempt import Attempt
from .channel import Channel, OnDurable
from .content import ContentSource, Identity

_IDENTITY = Identity("fake", "fake", "fake", "fake", "fake", "fake", "fake", "fake", 1, None)


def fake_attempt(
    instruction: str,
    args: object,
    inputs: Mapping[str, object],
    item: object,
    channel: Channel,
) -> Attempt:
    parts: dict[str, Any] = {
        "instruction": instruction,
        "args": _as_stored(args, "args"),
        "key": None if item is None else "fake",
        "item": _as_stored(item, "the item"),
        "inputs": {name: _as_stored(each, f"the input {name!r}") for name, each in inputs.items()},
        "failures": {},
        "prompt": render_scheduled_work_prompt(instruction, ()),
    }
    attempt = Attempt(_IDENTITY, ContentSource(parts, lambda _at, _digest: None), channel)
    attempt.is_fake, attempt.progress.lane = True, threading.get_ident()
    return attempt


def _as_stored(value: object, what: str) -> Any:
    return decode_value(encode_value(value, what))


class FakeChannel:
    def __init__(
        self,
        answers: Mapping[str, object],
        messages: Sequence[object] | Mapping[str | None, Sequence[object]],
        cancel_at: str | None,
    ) -> None:
        self._answers, self._cancel_at = answers, cancel_at
        queues = messages if isinstance(messages, Mapping) else {None: messages}
        self._messages = {topic: deque(queue) for topic, queue in queues.items()}
        self._ends: dict[str, Recorded] = {}
        self._orders = itertools.count(1)

    def send(self, request: Request, on_durable: OnDurable = None) -> None:
        pass

    def ask(self, request: Request, hear: Callable[[Any], None]) -> None:
        hear(self._reply_to(request))

    def _reply_to(self, request: Request) -> object:
        if isinstance(request, OpenWait):
            end = msgspec.structs.replace(self._end_of(request), order=next(self._orders))
            return self._ends.setdefault(request.event.name, end)
        if isinstance(request, Append) and isinstance(request.event, StepEnded):
            if request.delay is not None:
                return None
            return Recorded("step", "done", order=next(self._orders))
        if isinstance(request, ReadSteps):
            return Journal(), dict[int, Recorded]()
        if isinstance(request, Watch):
            return self._ends.get(request.name)
        if isinstance(request, BeginStep):
            return "cancel" if request.event.name == self._cancel_at else True
        is_cancel = isinstance(request, Append) and isinstance(request.event, CancelRaised)
        return Recorded("step", "failed", order=next(self._orders)) if is_cancel else None

    def _end_of(self, request: OpenWait) -> Recorded:
        name, kind = request.event.name, request.event.kind
        if name == self._cancel_at:
            return Recorded(kind, "failed")
        if kind == "sleep":
            return Recorded(kind, "done")
        if kind == "message" and (queue := self._messages.get(request.event.topic)):
            return Recorded(kind, "done", encode_value(queue.popleft(), "the message"))
        if name in self._answers:
            return Recorded(kind, "done", encode_value(self._answers[name], f"answers[{name!r}]"))
        if request.seconds is not None:
            return Recorded(kind, "timed_out")
        remedy = "Add one to messages" if kind == "message" else "Put that name in answers"
        raise GraphError("answer_required", f"the fake run waits for {name!r}. {remedy}.")
