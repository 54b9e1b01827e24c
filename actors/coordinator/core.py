"""The coordinator's core: `handle` takes a message in, and `plan` gives the effects out.

It folds the committed frames of each graph in memory, and has one batch at the store at a time.
So it always plans from committed state, and what arrives meanwhile shares the next commit.
"""

import itertools
from functools import partial

from ...eventlog.errors import GraphError
from ...eventlog.events import LimitReached
from ...eventlog.frames import Frame
from ...projections.content.failures import ReadPayload
from ...projections.state.apply import apply_frames
from ...projections.state.deadlines import has_sleeping_work, next_deadline
from ...projections.state.graph import GraphState
from ...projections.state.nodes import Node, Ref
from ...projections.state.phases import COMPLETED
from ..protocol import messages as m
from ..protocol.commands import Append, Command, PassDeadlines
from ..protocol.run_messages import AskPermit, ReturnPermit
from . import attempts, outcomes, permits, starts, supervision
from .review import forget_backoff, review_changes
from .selection import Selection, unlocked_by
from .state import Context, Drive, Permit, Proposal, Settings
from .status import look_up_result
from .timers import Deadlines

WRITE_RETRY_SECONDS = 0.25
# After `close` has told runs to stop, it waits this long to record that they did.
CLOSE_PATIENCE_SECONDS = 0.5


class Coordinator:
    def __init__(self, settings: Settings, read: ReadPayload) -> None:
        self._context = Context(settings, read)
        self._selection = Selection(self._context)
        self._drives: dict[str, Drive] = {}
        self._loading: dict[str, list[m.WakeUp]] = {}
        self._at_store: dict[int, Proposal] = {}
        self._numbers = itertools.count()
        self._deadlines = Deadlines()
        self._closers: list[object] = []
        self._out_of_patience = False
        self._awaiting_rest: list[object] = []

    def next_due(self) -> float | None:
        """When `plan` must be called again if no message comes, on the clock of `now`."""
        context = self._context
        due = context.timers.next_due()
        if not context.settings.is_clock_fake and (delay := context.delays.next_due()) is not None:
            due = delay if due is None else min(due, delay)
        if not self._deadlines.of_graph or context.closing or context.settings.is_clock_fake:
            return due
        deadline = self._deadlines.next_due() or 0.0
        wait = min(max(deadline - context.settings.clock(), 0.001), outcomes.CLOCK_CHECK_SECONDS)
        return context.now + wait if due is None else min(due, context.now + wait)

    def handle(self, message: m.Message, now: float) -> None:
        context = self._context
        context.now = now
        if isinstance(message, m.Reported):
            self._on_reported(message)
        elif isinstance(message, m.Committed):
            self._on_committed(message)
        elif isinstance(message, m.Inspected):
            if active := context.attempts.get(message.ticket):
                context.touched[active.drive] = None
                attempts.on_inspected(context, active, message.inspection)
        elif isinstance(message, m.WakeUp):
            self._wake(message)
        elif isinstance(message, m.Loaded | m.LoadFailed | m.Unloaded):
            self._on_residence(message)
        elif isinstance(message, m.CommitFailed):
            self._on_commit_failed(message)
        elif isinstance(message, m.WakeAt):
            if message.graph_id not in self._drives:
                self._deadlines.set(message.graph_id, message.due)
            else:
                self._wake(m.WakeUp(message.graph_id))
        elif isinstance(message, m.StopWaiting):
            self._on_gave_up(message)
        elif isinstance(message, m.Close):
            self._close(message)
        elif isinstance(message, m.AwaitRest):
            self._awaiting_rest.append(message.waiter)
        elif isinstance(message, m.Prepared):
            starts.on_prepared(context, self._touch(message.graph_id), message.preparations)
        else:
            supervision.on_turn_ended(context, self._touch(message.graph_id), message)

    def plan(self, now: float) -> list[m.Effect]:
        context = self._context
        context.now = now
        context.timers.run_due(now)
        context.delays.run_due(context.steady)
        if self._deadlines.of_graph and not context.closing:
            for graph_id in self._deadlines.take_due(context.settings.clock()):
                self._wake(m.WakeUp(graph_id))
        self._review()
        for drive in context.touched if context.waiting else ():
            permits.end_unwanted_waits(context, drive)
        may_commit = not self._at_store
        if may_commit:
            while self._start_work():
                self._review()
        touched, context.touched = context.touched, {}
        for drive in touched:
            self._settle(drive)
        if may_commit and context.outbox:
            self._commit()
        if self._closers:
            self._finish_closing()
        if self._awaiting_rest and (rest := self._state_of_rest()):
            while self._awaiting_rest:
                context.answer(self._awaiting_rest.pop(), rest)
        effects, context.effects = context.effects, []
        return effects

    def settles_at_once(self, ticket: int, request: AskPermit | ReturnPermit, now: float) -> bool:
        """Give the permit or take it back, if that needs no wait and no effect."""
        self._context.now, active = now, self._context.attempts.get(ticket)
        if active is None or isinstance(request, ReturnPermit):
            return self._selection.returns_at_once(active and active.permits.get(request.number))
        permit = None if request.is_remote else permits.permit_for(active, request, None)
        return isinstance(permit, Permit) and self._selection.takes_at_once(permit)

    def _state_of_rest(self) -> m.Rest | None:
        context = self._context
        waiting = [each for each in context.attempts.values() if each.watches or each.asks]
        if context.outbox or self._at_store or self._loading or context.adoptions:
            return None
        if len(context.attempts) > len(waiting) + len(context.slots.loans):
            return None
        if context.settings.has_supervisor and any(each.turn for each in self._drives.values()):
            return None
        dues = context.delays.next_due(), self._deadlines.next_due()
        names = {
            (each.drive.graph_id, each.node.work_id): [p.request.name for p in each.asks.values()]
            for each in waiting
        }
        return m.Rest([due for due in dues if due is not None], names)

    def _commit(self) -> None:
        context = self._context
        commands: list[tuple[int, str, Command[object]]] = []
        for proposal in context.outbox:
            if proposal.drive.unwritten is not None:  # It must not overtake those.
                proposal.drive.unwritten.append(proposal)
            else:
                number = next(self._numbers)
                self._at_store[number] = proposal
                commands.append((number, proposal.drive.graph_id, proposal.command))
        context.outbox = []
        if commands:
            context.effects.append(m.Commit(commands))

    def _touch(self, graph_id: str) -> Drive:
        drive = self._drives[graph_id]
        self._context.touched[drive] = None
        return drive

    def _review(self) -> None:
        for drive in self._context.touched:
            if drive.active:
                if drive.to_review:
                    review_changes(self._context, drive)
                if drive.frontier.lanes:
                    self._selection.enter(drive)

    def _on_reported(self, message: m.Reported) -> None:
        context = self._context
        if active := context.attempts.get(message.ticket):
            if isinstance(message.request, AskPermit | ReturnPermit):
                self._selection.on_permit(active, message.request, message.receipt)
            else:
                context.touched[active.drive] = None
                attempts.on_reported(context, active, message)
        else:
            attempts.answer_late(context, message, "of that attempt")

    def _on_committed(self, message: m.Committed) -> None:
        for frame in message.frames:
            drive = self._touch(frame.graph_id)
            was_paused = drive.state.paused
            apply_frames(drive.state, (frame,))
            if drive.state.shared_budget:
                self._context.settings.on_shared_budget()
            if drive.state.paused != was_paused:
                drive.to_review.update(dict.fromkeys(drive.attempts))
        for number, result in message.results:
            proposal = self._at_store.pop(number)
            proposal.drive.write_failed = False
            self._reply(proposal, result)
        self._tell_outcomes(message.frames)
        for graph_id in message.woken:
            self._wake(m.WakeUp(graph_id))
        # At once, so that a stop is known before the next message, which may be that run's result.
        self._review()

    def _tell_outcomes(self, frames: list[Frame]) -> None:
        context = self._context
        hearing, context.hearing = context.hearing, {}
        for frame in frames:
            for active in self._drives[frame.graph_id].watching:
                hearing.setdefault(active, [])
        for active, steps in hearing.items():
            outcomes.tell(context, active, steps)

    def _reply(self, proposal: Proposal, result: object) -> None:
        if isinstance(result, GraphError) and result.reason in ("log_corrupt", "log_unreadable"):
            raise result  # Planning again would only meet it again.
        proposal.drive.open_proposals -= 1
        self._context.touched[proposal.drive] = None
        if proposal.on_reply is not None:
            proposal.on_reply(result)

    def _on_commit_failed(self, message: m.CommitFailed) -> None:
        """Keep what the graph's runs reported and try again. Starts are planned anew."""
        context = self._context
        proposals = [self._at_store.pop(number) for number in message.numbers]
        drive = proposals[0].drive
        drive.write_failed = True
        # Its later starts too, or they would keep their slots from other graphs meanwhile.
        proposals += [proposal for proposal in context.outbox if proposal.drive is drive]
        context.outbox = [proposal for proposal in context.outbox if proposal.drive is not drive]
        drive.unwritten = [proposal for proposal in proposals if not proposal.is_start]
        self._answer_waiters(drive, message.error)
        for proposal in proposals:
            if proposal.is_start:
                self._reply(proposal, message.error)
        context.after(WRITE_RETRY_SECONDS, drive, partial(self._write_again, drive))

    def _write_again(self, drive: Drive) -> None:
        proposals, drive.unwritten = drive.unwritten or [], None
        attempts.withdraw_unwritten(proposals)
        drive.write_failed = bool(proposals)
        self._context.outbox[:0] = proposals

    def _on_residence(self, message: m.Loaded | m.LoadFailed | m.Unloaded) -> None:
        graph_id = message.graph_id
        if isinstance(message, m.LoadFailed):
            for wake_up in self._loading.pop(graph_id, ()):
                self._context.answer(wake_up.waiter, message.error)
        elif isinstance(message, m.Loaded):
            if graph_id not in self._drives:
                state = message.state or GraphState(graph_id)
                apply_frames(state, () if message.state else message.frames)
                self._drives[graph_id] = Drive(state)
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
                shares = context.shares(self._drives.get(message.lender_graph), message.lender)
                context.slots.lend(shares, message.loan or message.waiter)

    def _on_gave_up(self, message: m.StopWaiting) -> None:
        for index, wait in enumerate(waits := self._loading.get(message.graph_id, [])):
            if wait.waiter is message.waiter:
                waits[index] = m.WakeUp(message.graph_id)
        if message.graph_id in self._drives:
            self._take_back(self._touch(message.graph_id).waiters.pop(message.waiter, None))

    def _take_back(self, wait: m.WakeUp | None) -> None:
        if wait is not None and wait.lender is not None:
            self._context.slots.take_back(wait.loan or wait.waiter)

    def _start_work(self) -> bool:
        """Select and propose starts. True if slots came back, so that another round may help."""
        context = self._context
        results: dict[Drive, dict[str, Ref]] = {}
        payloads: dict[int, bytes | None] = {}
        if context.settings.prepares_inline:
            for proposal in context.outbox:
                if proposal.result is not None and not proposal.drive.write_failed:
                    ref, payloads[proposal.result[0].position] = proposal.result
                    results.setdefault(proposal.drive, {})[ref.event.work_id] = ref
        ahead: list[tuple[Drive, Node]] = []
        for drive, refs in results.items():
            for node in unlocked_by(drive, refs):
                if node.work_id not in drive.attempts and node.work_id not in drive.set_aside:
                    drive.frontier.add(node)
                    ahead.append((drive, node))
            self._selection.enter(drive)
        if not self._selection.has_entrants and not ahead:
            return False
        selected = self._selection.select()
        for drive, node in ahead:
            if node.work_id not in drive.attempts:
                drive.frontier.discard(node)  # It got no slot, and the commit brings it back.

        def read(position: int, digest: bytes | None) -> bytes | None:
            return payloads[position] if position < 0 else context.read(position, digest)

        for drive, planned in selected.items():
            context.touched[drive] = None
            starts.begin_starts(context, drive, planned, results.get(drive, {}), read)
        # Work that was set aside, or not dispatched because of such work, gave its slot back.
        return "ended" in [active.stage for each in selected.values() for active in each]

    def _settle(self, drive: Drive) -> None:
        if not drive.active:
            return
        context, state = self._context, drive.state
        if state.deadlines:
            self._watch_deadline(drive)
        is_busy = bool(drive.open_proposals) or drive.write_failed or self._has_running_work(drive)
        if is_busy and not context.settings.has_supervisor:
            return
        is_limited = not is_busy and self._selection.is_limited(drive)
        if is_limited and not state.limited:
            event = LimitReached(context.settings.max_new_activations or 0)
            context.propose(drive, Append(event))
            return
        is_asleep = not state.paused and has_sleeping_work(state)
        is_idle = not (is_busy or is_limited or is_asleep or drive.is_stale)
        supervision.supervise(context, drive, is_idle)
        if is_busy or drive.open_proposals or supervision.awaits_turn(context, drive):
            return
        if state.budget:
            self._warn_of_unfed_limits(drive)
        if drive.waiters and is_asleep:
            return
        if drive.waiters and not context.closing:
            result = look_up_result(
                state,
                context.read,
                out_of_turns=supervision.is_out_of_turns(context, drive),
                stale=drive.is_stale,
            )
            self._answer_waiters(drive, result)
        if not drive.attempts and drive.turn is None:
            self._rest(drive)

    def _warn_of_unfed_limits(self, drive: Drive) -> None:
        state = drive.state
        unfed = state.budget.keys() - state.usage.keys() - drive.unfed_limits
        if unfed and not state.over_budget and (state.counts[COMPLETED] or state.usage):
            drive.unfed_limits |= unfed
            text = (
                f"graph {drive.graph_id!r} has run work under a limit on {sorted(unfed)}, and "
                "nothing has spent any, so that limit holds nothing back. "
                f"Call run.spend with that name, or limit what is spent: {sorted(state.usage)}."
            )
            self._context.effects.append(m.Warn(text))

    def _watch_deadline(self, drive: Drive) -> None:
        context = self._context
        deadline = None if drive.state.paused or context.closing else next_deadline(drive.state)
        if deadline is None or deadline[0] > max(context.settings.clock(), drive.state.time):
            self._deadlines.set(drive.graph_id, deadline and deadline[0])
        elif not drive.is_passing_deadlines:

            def on_reply(_: object) -> None:
                drive.is_passing_deadlines = False

            drive.is_passing_deadlines = True
            context.propose(drive, PassDeadlines(), on_reply)

    def _has_running_work(self, drive: Drive) -> bool:
        if drive.state.paused:
            # A pause does not wait for a run that ignores it, or that cannot be found just now.
            return any(
                active.holds_slot and not (active.stage == "inspecting" and active.timer)
                for active in drive.attempts.values()
            )
        return bool(drive.attempts or drive.timed_backoffs) or self._selection.has_work(drive)

    def _rest(self, drive: Drive) -> None:
        drive.active = False
        drive.heads.clear()
        drive.new_claims = drive.lost_plans = 0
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
            for active in context.attempts.values():
                if active.stage == "running" and not active.finished:
                    attempts.signal(context, active, "close")
                    context.touched[active.drive] = None
            context.timers.add(context.now + CLOSE_PATIENCE_SECONDS, lose_patience)

        context.closing = True
        self._closers.append(message.waiter)
        context.timers.add(context.now + message.grace, interrupt)

    def _finish_closing(self) -> None:
        context = self._context
        unwritten = context.outbox or self._at_store
        if self._out_of_patience:
            is_done = not unwritten
        else:
            running = any(active.holds_slot for active in context.attempts.values())
            is_held = any(drive.turn or drive.unwritten for drive in self._drives.values())
            is_done = not (unwritten or running or is_held)
        if is_done:
            for waiter in self._closers:
                context.answer(waiter, len(context.attempts))
            self._closers.clear()
