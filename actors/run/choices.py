"""Which failures an agent went on from, and which steps and waits it gave up.

Neither is logged until something follows from it. One that only ends the attempt is tried again.
"""

from collections.abc import Iterator

from ...eventlog import events as ev
from ...projections.content.failures import leaves_of
from .activity import has_left_its_job, is_unretrieved
from .errors import verdict_of
from .history import RunTurn


class Choices:
    """Those of an agent, or of one try of a step."""

    def __init__(self) -> None:
        # Failures that were handed back: those that stand, and the others.
        self._standing: dict[RunTurn, None] = {}
        self.open: dict[RunTurn, None] = {}
        # The open ones that stand once that job asks for more. None is the scope's own.
        self._by_job: dict[object, list[RunTurn]] = {}
        # What is yet to be logged: a failure, or a cancellation that came after that order.
        self.unlogged: list[tuple[RunTurn, int]] = []
        # Turns that were cancelled because of a failure, and so share its fate.
        self._cancelled_by: dict[RunTurn, list[tuple[RunTurn, int]]] = {}

    def add_failure(self, turn: RunTurn, stands: bool, own_is_busy: bool) -> None:
        """While the scope's own lane has a turn of its own, it is a sibling like any other."""
        if stands:
            self._standing[turn] = None
            return
        self.open[turn] = None
        if turn.is_own or not own_is_busy:
            self._by_job.setdefault(None, []).append(turn)
        if not turn.is_own:
            self._by_job.setdefault(turn.job, []).append(turn)

    def add_give_up(self, turn: RunTurn, seen: int, asks: int) -> bool:
        """True if the agent has already gone on, as it may without waiting for a race's loser."""
        if turn.cause is not None:
            turn.handed_at = turn.cause.handed_at
        if (failure := turn.failure) is not None and failure in self.open:
            self._cancelled_by.setdefault(failure, []).append((turn, seen))
            return False
        # With no outcome between them, only the log's order says which of two came first.
        for failure, rows in list(self._cancelled_by.items()):
            if rows[-1][1] == seen:
                self.unlogged += self._cancelled_by.pop(failure)
        self.unlogged.append((turn, seen))
        return turn.handed_at < asks

    def on_ask(self, turn: RunTurn) -> None:
        job = None if turn.is_own else turn.job
        for failed in self._by_job.pop(job, ()):
            if job is None and failed in self.open and _may_be_unseen(failed):
                self._by_job.setdefault(None, []).append(failed)
            else:
                self.stand(failed)

    def take_events(self, work_id: str, attempt: int) -> list[ev.Choice]:
        unlogged, self.unlogged = self.unlogged, []
        return [
            ev.GaveUp(work_id, attempt, turn.name, turn.origin, seen)
            if turn.is_cancellation and turn.origin is not None
            else ev.FailureStands(work_id, attempt, turn.name)
            for turn, seen in unlogged
        ]

    def stand(self, turn: RunTurn) -> None:
        if turn in self.open:
            del self.open[turn]
            self._standing[turn] = None
            self.unlogged += [(turn, 0), *self._cancelled_by.pop(turn, ())]

    def stand_before(self, asked_at: float) -> None:
        for turn in [turn for turn in self.open if turn.handed_at < asked_at]:
            self.stand(turn)

    def keep_give_ups(self) -> None:
        """The agent waits, so no failure has ended it."""
        while self._cancelled_by:
            self.unlogged += self._cancelled_by.popitem()[1]

    def on_error(self, error: BaseException, asks: int) -> RunTurn | None:
        """The scope ends with that error. Gives the failure behind it, if no retry can cure it."""
        raised, behind = _ids(error, with_context=False), _ids(error, with_context=True)
        by_error = {id(turn.error): turn for turn in self.open}
        for later in (*self.open, *self._standing):
            # A fallback failed too, while the agent was handling what came before it.
            for each in _ids(later.error, with_context=True) & by_error.keys():
                if by_error[each].handed_at <= later.asked_at:
                    self.stand(by_error[each])
        escaped = {id(turn.error): turn for turn in self.open if id(turn.error) in behind}
        since = min((turn.asked_at for turn in escaped.values()), default=asks)
        leaves, is_fatal = set(map(id, leaves_of(error))), verdict_of(error).fatal
        for turn in list(self.open):
            if id(turn.error) in escaped:
                # An agent that answers an unknown outcome with `Fatal` has dealt with it.
                if is_fatal and turn.is_unknown and id(turn.error) not in leaves:
                    self.stand(turn)
            elif turn.handed_at <= since or not _has_left_its_lane(turn):
                self.stand(turn)
        self.unlogged = [
            row for row in self.unlogged if not row[0].is_cancellation or row[0].handed_at < asks
        ]
        if escaped:
            return None
        return next((turn for turn in self._standing if id(turn.error) in raised), None)

    @property
    def has_unknown_outcome(self) -> bool:
        return any(turn.is_unknown for turn in self.open)


def _may_be_unseen(turn: RunTurn) -> bool:
    """Whether it ended a task or a job whose result the agent may not have looked at.

    If more did follow from it, a retry cannot retrace that, and so finds that it stands.
    """
    if turn.is_own or (turn.task is not None and not is_unretrieved(turn.task)):
        return False
    return turn.task is not None or _has_left_its_lane(turn)


def _has_left_its_lane(turn: RunTurn) -> bool:
    """Whether it ended its task or job, beside the failure that ended the scope."""
    task, error = turn.task, turn.error
    if task is None:
        return error is not None and has_left_its_job(error)
    raised = task.exception() if task.done() and not task.cancelled() else None
    return raised is not None and id(error) in _ids(raised, with_context=True)


def _ids(error: BaseException | None, with_context: bool) -> set[int]:
    """Of the error and of those that it holds, or was raised from."""
    found, left = set[int](), [] if error is None else [error]
    while left:
        if id(each := left.pop()) not in found:
            found.add(id(each))
            left += _linked(each, with_context)
    return found


def _linked(error: BaseException, with_context: bool) -> Iterator[BaseException]:
    links = [*leaves_of(error), error.__cause__, error.__context__ if with_context else None]
    return (each for each in links if isinstance(each, BaseException))
