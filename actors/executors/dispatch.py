"""Carrying out the coordinator's effects, so that no host code runs on its thread."""

import os
from collections.abc import Callable
from functools import partial
from typing import cast, get_args

from ...eventlog import ids
from ...eventlog.limits import check_choice
from ...projections.content.failures import ReadPayload
from ...projections.content.reports import UNDISPATCHED_EVENT_ID, encode_report
from ..coordinator.prepare import Renderer, prepare
from ..protocol import messages as m
from ..run.activation import Activation
from ..run.attempt import Attempt
from ..run.channel import CoordinatorChannel
from ..run.content import ContentSource, identity_of
from ..runtime.logs import logger
from ..runtime.replies import Replies, Reply
from ..runtime.workers import Workers
from .executor import Executor, OperatorRequest

_MAX_INSPECTIONS = 8


class Dispatcher:
    def __init__(
        self,
        executor: Executor,
        read: ReadPayload,
        replies: Replies,
        tell: Callable[[m.Message], None],
        new_id: Callable[[], str],
        renderer: Renderer | None,
        call_supervisor: Callable[[m.CallSupervisor], None] | None,
    ) -> None:
        self._executor = executor
        self._read = read
        self._replies = replies
        self._tell = tell
        self._new_id = new_id
        self._renderer = renderer
        self._call_supervisor = call_supervisor
        # One thread, so that a stop never overtakes the start that it is meant for.
        self._ordered = Workers("dispatch", limit=1)
        self._inspectors = Workers("inspect", limit=_MAX_INSPECTIONS)
        self._preparers = Workers("prepare")
        self._never_blocks = getattr(executor, "never_blocks", None) is True
        self._reports_agent_calls = getattr(executor, "reports_agent_calls", None) is True

    def perform(self, effect: m.Effect) -> None:
        if isinstance(effect, m.Launch):
            self._on(self._ordered, self._launch, effect.task)
        elif isinstance(effect, m.Respond):
            if callable(effect.waiter):  # An executor's `on_durable`.
                self._ordered.submit(effect.waiter)
            else:
                self._replies.settle(cast("Reply", effect.waiter), effect.value)
        elif isinstance(effect, m.StopSession):
            self._on(self._ordered, self._executor.stop_session, effect.session_id, effect.reason)
        elif isinstance(effect, m.Inspect):
            self._on(self._inspectors, self._inspect, effect.task)
        elif isinstance(effect, m.Prepare):
            self._preparers.submit(partial(self._prepare, effect))
        elif isinstance(effect, m.Warn):
            logger.warning("%s", effect.text)
        elif isinstance(effect, m.CallSupervisor) and self._call_supervisor is not None:
            self._call_supervisor(effect)

    def close(self) -> None:
        self._ordered.close(patience=5.0)
        self._inspectors.close()
        self._preparers.close()
        close = getattr(self._executor, "close", None)
        if close is not None:
            close()

    def _on(self, workers: Workers, job: Callable[..., object], *arguments: object) -> None:
        if self._never_blocks:
            job(*arguments)
        else:
            workers.submit(partial(job, *arguments))

    def _attempt(self, task: m.Task, event_prefix: str = "") -> Attempt:
        channel = CoordinatorChannel(task.ticket, self._tell, self._replies)
        source = ContentSource(task, self._read, task.journal)
        return Attempt(identity_of(task), source, channel, event_prefix)

    def _launch(self, task: m.Task) -> None:
        attempt = self._attempt(task)
        if not self._reports_agent_calls:
            attempt.mark_called()
        try:
            self._executor.run_claimed_intent(Activation(attempt))
        except BaseException as error:
            report = encode_report(UNDISPATCHED_EVENT_ID, "failed", error)
            self._tell(m.Reported(task.ticket, report))

    def _inspect(self, task: m.Task) -> None:
        # The earlier process numbered this attempt's events too.
        activation = Activation(self._attempt(task, event_prefix=f"{os.urandom(6).hex()}."))
        try:
            answer = self._executor.inspect(activation)
            inspection = check_choice(answer, "the answer of inspect", get_args(m.Inspection))
        except BaseException as error:
            logger.warning("%r could not be inspected", activation, exc_info=error)
            inspection = "cannot_tell"
        self._tell(m.Inspected(task.ticket, cast("m.Inspection", inspection)))

    def _prepare(self, effect: m.Prepare) -> None:
        preparations = [
            prepare(candidate, self._read, self._new_id, self._provision, self._renderer)
            for candidate in effect.candidates
        ]
        self._tell(m.Prepared(effect.graph_id, preparations))

    def _provision(self, candidate: m.Candidate) -> str | None:
        graph_id, node = candidate.graph_id, candidate.node
        operator_id = ids.operator_id(graph_id, node.operator_owner)
        session_id = ids.session_id(graph_id, node.operator_owner)
        request = OperatorRequest(graph_id, node.work_id, node.spec.agent, operator_id, session_id)
        return self._executor.provision_operator(request)
