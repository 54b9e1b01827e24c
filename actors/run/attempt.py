"""What our own executors use of an activation, beyond its public interface."""

import contextlib
import sys
import threading
import time
from collections.abc import Callable
from functools import partial

import msgspec

from ...eventlog.payloads import digest
from ...projections.content.reports import Report
from ...projections.state.nodes import Journal
from ..protocol import run_messages as requests
from .activity import current_lane
from .channel import Channel, OnDurable
from .content import ContentSource, Identity
from .history import Past
from .inheritance import let_threads_inherit
from .pacer import Pacer
from .patience import Clock
from .progress import Progress
from .reporting import Reporter
from .steps import Steps


class Attempt:
    """With an `event_prefix` it is adopted: its agent was called by an earlier process."""

    is_fake = False

    def __init__(
        self,
        identity: Identity,
        source: ContentSource,
        channel: Channel,
        event_prefix: str = "",
        clock: Clock | None = None,
    ) -> None:
        self.identity, self.source, self.channel = identity, source, channel
        self.progress = Progress(identity.work_id, identity.attempt, event_prefix)
        self.around_end: Callable[[], contextlib.AbstractContextManager[None]] | None = None
        self._is_adopted = bool(event_prefix)
        self._clock = clock or Clock(time.monotonic())
        self._made: list[tuple[Steps, Reporter]] = []
        self._called_at: float | None = None
        self._took: float | None = None

    @property
    def steps(self) -> Steps:
        return (self._made or self._make())[0][0]

    @property
    def reporter(self) -> Reporter:
        return (self._made or self._make())[0][1]

    def key_of(self, step: str | None) -> str:
        identity = self.identity
        parts = identity.graph_id, identity.work_id, identity.key_seed, step
        return digest(msgspec.msgpack.encode(parts)).hex()[:32]

    def enter(self, run: object) -> None:
        """The agent is called, or awaited, in this thread or task and with that run as current."""
        progress = self.progress
        progress.lane, progress.run_key = current_lane(), id(run)
        let_threads_inherit()
        progress.error_outside = sys.exception()
        if self._made:
            self.steps.pacer.top.lane = progress.lane
        elif self.source.journal is not None:
            progress.earlier_threads = set(threading.enumerate())

    def mark_called(self) -> None:
        """The work's timeout counts from the first such call."""
        if self.identity.timeout is not None and self._called_at is None:
            self._called_at = self._clock.now()
            self.channel.send(requests.AgentCalled())

    def mark_returned(self) -> None:
        if self._called_at is not None and self._took is None:
            self._took = self._clock.now() - self._called_at

    def close(self, error: BaseException | None) -> str | None:
        """The agent has returned, or raised. Names the failure behind its error, if that stands."""
        has_history = self.source.journal is not None and not self._is_adopted
        if self.progress.has_ended or not (self._made or has_history):
            return None
        return self.steps.pacer.close(self.steps.pacer.top, error)

    def end(self, outcome: Report | None, on_durable: OnDurable) -> None:
        """Report the end once no step is in flight. None is an unknown outcome."""
        self.progress.has_ended = self.progress.is_over = True
        if self._made:
            self.steps.pacer.end(partial(self._send_end, outcome, on_durable))
        else:
            self._send_end(outcome, on_durable)

    def _make(self) -> list[tuple[Steps, Reporter]]:
        """On first use, since many runs only return. Of two that race, the first stands."""
        progress = self.progress
        pacer = Pacer(progress, Past(self.source.journal or Journal()), self.channel, self._clock)
        steps = Steps(pacer, self.source)
        self._made.append((steps, Reporter(steps, self._is_adopted)))
        if self.steps is steps and not progress.has_ended:
            progress.on_stop, pacer.patience.force_end = pacer.stop, partial(self.end, None, None)
        return self._made

    def _send_end(self, outcome: Report | None, on_durable: OnDurable) -> None:
        around_end, self.around_end, self.progress.on_stop = self.around_end, None, None
        request = self.progress.ending or outcome
        if request is None or (outcome is None and self.progress.is_stopped):
            request = requests.Interrupted()
        elif self._took is not None:
            request = msgspec.structs.replace(request, took=self._took)
        with (around_end or contextlib.nullcontext)():
            self.channel.send(request, on_durable)
