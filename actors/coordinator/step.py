"""The coordinator's core: `handle` takes a message in, and `plan` gives the effects out.

It folds the committed frames of each graph in memory, and has one batch at the store at a time.
So it always plans from committed state, and what arrives meanwhile shares the next commit.
"""

from ...eventlog.errors import GraphError
from ...eventlog.events import LimitReached
from ...projections.content.failures import ReadPayload
from ...projections.state.apply import Progress
from ...projections.state.nodes import Node, Ref
from . import attempts, starts, supervision
from . import messages as m
from .review import forget_backoff, review_changes
from .selection import Selection, unlocked_by
from .state import Context, Drive, Proposal, Settings
from .status import look_up_result

WRITE_RETRY_SECONDS = 0.25
# After `close` has told runs to stop, it waits this long to record that they did.
CLOSE_PATIENCE_SECONDS = 0.5

_FLIGHT_NEWS = (m.Reported, m.Inspected)


class Coordinator:
    def __init__(self, settings: Settings, read: ReadPayload) -> None:
        self._context = Context(settings, read)
        self._selection = Selection(self._context)
        self._drives: dict[str, Drive] = {}
        self._loading: dict[str, list[m.WakeUp]] = {}
        self._at_store: list[Proposal] | None = None
        self._write_failed = self._resting = False
        self._closers: list[object] = []
        self._out_of_patience = False

    def next_due(self) -> float | None:
        """When `plan` must be called again if no message comes, on the clock of `now`."""
        return self._context.timers.next_due()

    def handle(self, message: m.Message, now: float) -> None:
        context = self._context
        context.now = now
        if isinstance(message, _FLIGHT_NEWS):
            self._on_flight_news(message)
        elif isinstance(message, m.Committed):
            self._on_committed(message)
        elif isinstance(message, m.WakeUp):
            self._wake(message)
        elif isinstance(message, m.Loaded | m.LoadFailed | m.Unloaded):
            self._on_residence(message)
        elif isinstance(message, m.CommitFailed):
            self._on_commit_failed(message.error)
        elif isinstance(message, m.GaveUp):
            self._on_gave_up(message)
        elif isinstance(message, m.Close):
            self._close(message)
        elif isinstance(message, m.Prepared):
            starts.on_prepared(context, self._touch(message.graph_id), message.preparations)
        else:
            supervision.on_turn_ended(context, self._touch(message.graph_id), message)

    def plan(self, now: float) -> list[m.Effect]:
        context = self._context
        context.now = now
        context.timers.run_due(now)
        self._review()
        may_commit = self._at_store is None and not self._resting
        # After a failed write, results go first and alone: they are what must not be lost.
        if may_commit and not (self._write_failed and context.outbox):
            while self._start_work():
                self._review()
        touched, context.touched = context.touched, {}
        for drive in touched:
            self._settle(drive)
        if may_commit and context.outbox:
            self._at_store, context.outbox = context.outbox, []
            commands = [(each.drive.graph_id, each.command) for each in self._at_store]
            context.effects.append(m.Commit(commands))
        if self._closers:
            self._finish_closing()
        effects, context.effects = context.effects, []
        return effects

    def _touch(self, graph_id: str) -> Drive:
        drive = self._drives[graph_id]
        self._context.touched[drive] = None
        return drive

    def _review(self) -> None:
        for drive in self._context.touched:
            if drive.active:
                review_changes(self._context, drive)
                self._selection.enter(drive)

    def _on_flight_news(self, message: m.Reported | m.Inspected) -> None:
        context = self._context
        flight = context.flights.get(message.ticket)
        if flight is None:
            context.answer(message.receipt if isinstance(message, m.Reported) else None)
            return
        context.touched[flight.drive] = None
        if isinstance(message, m.Reported):
            attempts.on_reported(context, flight, message)
        else:
            attempts.on_inspected(context, flight, message.inspection)

    def _on_committed(self, message: m.Committed) -> None:
        for frame in message.frames:
            drive = self._touch(frame.graph_id)
            was_paused = drive.progress.paused
            drive.progress.apply((frame,))
            if drive.progress.paused != was_paused:
                drive.to_review.update(dict.fromkeys(drive.flights))
        if message.results is not None and self._at_store is not None:
            proposals, self._at_store, self._write_failed = self._at_store, None, False
            for proposal, result in zip(proposals, message.results, strict=True):
                self._reply(proposal, result)
        for graph_id in message.woken:
            self._wake(m.WakeUp(graph_id))
        # At once, so that a stop is known before the next message, which may be that run's result.
        self._review()

    def _reply(self, proposal: Proposal, result: object) -> None:
        if isinstance(result, GraphError) and result.reason in ("log_corrupt", "log_unreadable"):
            raise result  # Planning again would only meet it again.
        proposal.drive.open_proposals -= 1
        self._context.touched[proposal.drive] = None
        if proposal.on_reply is not None:
            proposal.on_reply(result)

    def _on_commit_failed(self, error: GraphError) -> None:
        """Keep what runs reported and try again. Starts are planned anew."""
        context = self._context
        proposals, self._at_store = self._at_store or [], None
        context.outbox[:0] = [proposal for proposal in proposals if not proposal.is_start]
        # No drive gets further until this batch is written.
        for drive in self._drives.values():
            self._answer_waiters(drive, error)
        for proposal in proposals:
            if proposal.is_start:
                self._reply(proposal, error)

        def stop_resting() -> None:
            self._resting = False

        self._write_failed = self._resting = True
        context.timers.add(context.now + WRITE_RETRY_SECONDS, stop_resting)

    def _on_residence(self, message: m.Loaded | m.LoadFailed | m.Unloaded) -> None:
        graph_id = message.graph_id
        if isinstance(message, m.LoadFailed):
            for wake_up in self._loading.pop(graph_id, ()):
                self._context.answer(wake_up.waiter, message.error)
        elif isinstance(message, m.Loaded):
            if graph_id not in self._drives:
                progress = Progress(graph_id)
                progress.apply(message.frames)
                self._drives[graph_id] = Drive(progress)
            self._drives[graph_id].in_store = True
            for wake_up in self._loading.pop(graph_id, ()):
                self._wake(wake_up)
        elif self._drives[graph_id].active:
            self._drives[graph_id].in_store = False
        else:
            self._forget(self._drives[graph_id])

    def _wake(self, message: m.WakeUp) -> None:
        context, graph_id = self._context, message.graph_id
        if graph_id not in self._drives:
            if graph_id not in self._loading:
                context.effects.append(m.Pin(graph_id, True))
            self._loading.setdefault(graph_id, []).append(message)
            return
        drive = self._touch(graph_id)
        if not drive.active:
            drive.active = True
            context.effects.append(m.Pin(graph_id, True))
        if drive.is_stale:
            drive.lost_plans = 0
        drive.to_review.update(dict.fromkeys(sorted(drive.set_aside)))
        drive.set_aside.clear()
        if message.waiter is not None:
            drive.waiters[message.waiter] = message
            if message.lender is not None:
                context.slots.lend(message.lender, message.loan or message.waiter)

    def _on_gave_up(self, message: m.GaveUp) -> None:
        if message.graph_id in self._drives:
            self._take_back(self._drives[message.graph_id].waiters.pop(message.waiter, None))

    def _take_back(self, wait: m.WakeUp | None) -> None:
        if wait is not None and wait.lender is not None:
            self._context.slots.take_back(wait.lender, wait.loan or wait.waiter)

    def _start_work(self) -> bool:
        """Select and propose starts. True if slots came back, so that another round may help."""
        context = self._context
        results: dict[Drive, dict[str, Ref]] = {}
        payloads: dict[int, bytes | None] = {}
        if not context.outbox and not self._selection.has_entrants:
            return False
        if context.settings.prepares_inline:
            for proposal in context.outbox:
                if proposal.result is not None:
                    ref, payloads[proposal.result[0].position] = proposal.result
                    results.setdefault(proposal.drive, {})[ref.event.work_id] = ref
        ahead: list[tuple[Drive, Node]] = []
        for drive, refs in results.items():
            for node in unlocked_by(drive, refs):
                if node.work_id not in drive.flights and node.work_id not in drive.set_aside:
                    drive.frontier.add(node)
                    ahead.append((drive, node))
            self._selection.enter(drive)
        selected = self._selection.select()
        for drive, node in ahead:
            if node.work_id not in drive.flights:
                drive.frontier.discard(node)  # It got no slot, and the commit brings it back.

        def read(position: int, digest: bytes | None) -> bytes | None:
            return payloads[position] if position < 0 else context.read(position, digest)

        for drive, flights in selected.items():
            context.touched[drive] = None
            starts.begin_starts(context, drive, flights, results.get(drive, {}), read)
        # Work that was set aside, or not dispatched because of such work, gave its slot back.
        return any(flight.stage == "ended" for flights in selected.values() for flight in flights)

    def _settle(self, drive: Drive) -> None:
        if not drive.active:
            return
        context, progress = self._context, drive.progress
        is_busy = bool(drive.open_proposals) or self._has_running_work(drive)
        if is_busy and not context.settings.has_supervisor:
            return
        is_limited = not is_busy and self._selection.is_limited(drive)
        if is_limited and not progress.limited:
            event = LimitReached(context.settings.max_new_activations or 0)
            context.propose(drive, lambda draft: draft.append(event))
            return
        supervision.supervise(context, drive, not (is_busy or is_limited or drive.is_stale))
        if is_busy or drive.open_proposals or supervision.awaits_turn(context, drive):
            return
        if drive.waiters and not context.closing:
            result = look_up_result(
                progress,
                context.read,
                out_of_turns=supervision.is_out_of_turns(context, drive),
                stale=drive.is_stale,
            )
            self._answer_waiters(drive, result)
        if not drive.flights and drive.turn is None:
            self._rest(drive)

    def _has_running_work(self, drive: Drive) -> bool:
        if drive.progress.paused:
            # A pause does not wait for a run that ignores it, or that cannot be found just now.
            return any(
                flight.holds_slot and not (flight.stage == "inspecting" and flight.timer)
                for flight in drive.flights.values()
            )
        return bool(drive.flights or drive.timed_backoffs) or self._selection.has_work(drive)

    def _rest(self, drive: Drive) -> None:
        drive.active = False
        drive.new_claims = drive.lost_plans = 0
        self._selection.leave(drive)
        self._context.effects.append(m.Pin(drive.graph_id, False))
        if not drive.in_store:
            self._forget(drive)

    def _forget(self, drive: Drive) -> None:
        for work_id in list(drive.backoffs):
            forget_backoff(self._context, drive, work_id)
        del self._drives[drive.graph_id]

    def _answer_waiters(self, drive: Drive, value: object) -> None:
        for waiter, wait in drive.waiters.items():
            self._take_back(wait)
            self._context.answer(waiter, value)
        drive.waiters.clear()

    def _close(self, message: m.Close) -> None:
        """Start nothing more, give runs their grace, then interrupt them."""
        context = self._context

        def lose_patience() -> None:
            self._out_of_patience = True

        def interrupt() -> None:
            for flight in context.flights.values():
                if flight.stage == "running" and not flight.finished:
                    attempts.signal(context, flight, "close")
            context.timers.add(context.now + CLOSE_PATIENCE_SECONDS, lose_patience)

        context.closing = True
        self._closers.append(message.waiter)
        context.timers.add(context.now + message.grace, interrupt)

    def _finish_closing(self) -> None:
        context = self._context
        unwritten = context.outbox or self._at_store is not None
        if self._out_of_patience:
            is_done = self._write_failed or not unwritten
        else:
            running = any(flight.holds_slot for flight in context.flights.values())
            in_turn = any(drive.turn is not None for drive in self._drives.values())
            is_done = not (unwritten or running or in_turn)
        if is_done:
            for waiter in self._closers:
                context.answer(waiter, len(context.flights))
            self._closers.clear()
