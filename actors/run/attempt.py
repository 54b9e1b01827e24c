"""What our own executors use of an activation, beyond its public interface."""

import threading
from collections.abc import Callable
from functools import partial

import msgspec

from ...eventlog.payloads import digest
from ...projections.content.reports import Report
from ...projections.state.nodes import Journal
from ..protocol import run_messages as requests
from .channel import Channel, OnDurable
from .content import Content, Identity
from .history import Past
from .pacer import Pacer
from .patience import Clock, Patience
from .progress import AttemptProgress, current_lane
from .reporting import Reporter
from .steps import Steps
from .tries import Tries

_REAL_CLOCK = Clock()


class Attempt:
    is_fake = False

    def __init__(
        self,
        identity: Identity,
        content: Content,
        channel: Channel,
        event_prefix: str = "",
        clock: Clock = _REAL_CLOCK,
    ) -> None:
        self.identity = identity
        self.content = content
        self.channel = channel
        self.progress = AttemptProgress(identity.work_id)
        self.before_end: Callable[[], None] | None = None
        self._event_prefix = event_prefix
        self._clock = clock
        self._began = clock.now()
        self._made: list[tuple[Steps, Reporter]] = []
        self._called_at: float | None = None
        self._took: float | None = None

    @property
    def steps(self) -> Steps:
        return (self._made or self._make())[0][0]

    @property
    def reporter(self) -> Reporter:
        return (self._made or self._make())[0][1]

    @property
    def must_wait(self) -> bool:
        """Whether it ends to wait, or for a changed path, whatever its agent does from here."""
        return bool(self._made) and self._pacer.ending is not None

    def key_of(self, step: str | None) -> str:
        identity = self.identity
        parts = identity.graph_id, identity.work_id, identity.key_seed, step
        return digest(msgspec.msgpack.encode(parts)).hex()[:32]

    def enter(self, run: object) -> None:
        """The agent is called, or awaited, in this thread or task and with that run as current."""
        progress = self.progress
        progress.lane, progress.run_key = current_lane(), id(run)
        if self._made:
            self._pacer.top.lane = progress.lane
        elif self.content.journal is not None:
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
        if self.progress.has_ended or not (self._made or self._has_history):
            return None
        standing = self._pacer.close(self._pacer.top, error)
        return standing and standing.name

    def end(self, outcome: Report | None, on_durable: OnDurable) -> None:
        """Report the end once no step is in flight. None is an unknown outcome."""
        self.progress.has_ended = True
        if self._made:
            self._pacer.end(partial(self._send_end, outcome, on_durable))
        else:
            self._send_end(outcome, on_durable)

    @property
    def _has_history(self) -> bool:
        """An executor that adopts an attempt reports the end of an agent that ran elsewhere."""
        return self.content.journal is not None and not self._event_prefix

    @property
    def _pacer(self) -> Pacer:
        return self.steps.tries.pacer

    def _make(self) -> list[tuple[Steps, Reporter]]:
        """On first use, since many runs only return. Of two that race, the first stands."""
        progress, prefix = self.progress, self._event_prefix
        patience = Patience(progress, self._clock, self._began)
        past = Past(self.content.journal or Journal())
        pacer = Pacer(progress, past, self.channel, patience, self.identity.attempt, prefix)
        tries = Tries(pacer, self.content, self.is_fake)
        self._made.append((Steps(tries), Reporter(tries, is_adopted=bool(prefix))))
        if self._pacer is pacer and not progress.has_ended:
            progress.on_stop, pacer.force_end = pacer.stop, partial(self.end, None, None)
        return self._made

    def _send_end(self, outcome: Report | None, on_durable: OnDurable) -> None:
        before_end, self.before_end, self.progress.on_stop = self.before_end, None, None
        if before_end is not None:
            before_end()
        request = self._pacer.ending if self.must_wait else outcome
        if request is None or (outcome is None and self.progress.is_stopped):
            self.channel.send(requests.Interrupted(), on_durable)
        elif self._took is None:
            self.channel.send(request, on_durable)
        else:
            self.channel.send(msgspec.structs.replace(request, took=self._took), on_durable)
