"""Which failures an agent went on from, and which steps and waits it gave up.

Neither is logged until something follows from it. One that only ends the attempt is tried again.
"""

from collections.abc import Iterator

from ...projections.content.failures import leaves_of
from .activity import has_left_its_job
from .errors import verdict_of
from .history import Lane, Turn


class Choices:
    """Those of an agent, or of one try of a step."""

    def __init__(self) -> None:
        # Failures that were handed back: those that stand, and the others.
        self._standing: dict[Turn, None] = {}
        self._open: dict[Turn, None] = {}
        # The open ones that stand once that lane asks for more. None is the scope's own.
        self._by_lane: dict[Lane | None, list[Turn]] = {}
        # What is yet to be logged: a failure, or a turn that was given up at that offset.
        self.unlogged: list[tuple[Turn, float | None]] = []
        # Turns that were cancelled because of a failure, and so share its fate.
        self._cancelled_by: dict[Turn, list[tuple[Turn, float | None]]] = {}

    def add_failure(self, turn: Turn, stands: bool, own_is_busy: bool) -> None:
        """While the scope's own lane has a turn of its own, it is a sibling like any other."""
        if stands:
            self._standing[turn] = None
            return
        self._open[turn] = None
        if turn.is_own or not own_is_busy:
            self._by_lane.setdefault(None, []).append(turn)
        if turn.task is not None:  # A pool's thread may go on to a job that knows nothing of it.
            self._by_lane.setdefault(turn.lane, []).append(turn)

    def add_give_up(self, turn: Turn, offset: float, cause: Turn | None) -> None:
        if cause is not None and cause in self._open:
            self._cancelled_by.setdefault(cause, []).append((turn, offset))
        else:
            self.unlogged.append((turn, offset))

    def on_ask(self, turn: Turn) -> None:
        for failed in self._by_lane.pop(None if turn.is_own else turn.lane, ()):
            self.stand(failed)

    def stand(self, turn: Turn) -> None:
        if turn in self._open:
            del self._open[turn]
            self._standing[turn] = None
            self.unlogged += [(turn, None), *self._cancelled_by.pop(turn, ())]

    def stand_before(self, asked_at: float) -> None:
        for turn in [turn for turn in self._open if turn.handed_at < asked_at]:
            self.stand(turn)

    def keep_give_ups(self) -> None:
        """The agent waits, so no failure has ended it."""
        while self._cancelled_by:
            self.unlogged += self._cancelled_by.popitem()[1]

    def on_error(self, error: BaseException, asks: int) -> Turn | None:
        """The scope ends with that error. Gives the failure behind it, if no retry can cure it."""
        self.unlogged = [row for row in self.unlogged if row[1] is None or row[0].handed_at < asks]
        raised, behind = _ids(error, with_context=False), _ids(error, with_context=True)
        escaped = [turn for turn in self._open if id(turn.error) in behind]
        since = min((turn.asked_at for turn in escaped), default=asks)
        leaves, is_fatal = set(map(id, leaves_of(error))), verdict_of(error).fatal
        for turn in list(self._open):
            if turn in escaped:
                # An agent that answers an unknown outcome with `Fatal` has dealt with it.
                if is_fatal and turn.is_unknown and id(turn.error) not in leaves:
                    self.stand(turn)
            elif turn.handed_at < since or not _has_left_its_lane(turn):
                self.stand(turn)
        if escaped:
            return None
        return next((turn for turn in self._standing if id(turn.error) in raised), None)

    @property
    def has_unknown_outcome(self) -> bool:
        return any(turn.is_unknown for turn in self._open)


def _has_left_its_lane(turn: Turn) -> bool:
    """Whether it ended its task or job, beside the failure that ended the scope."""
    task, error = turn.task, turn.error
    if task is None:
        return error is not None and has_left_its_job(error)
    raised = task.exception() if task.done() and not task.cancelled() else None
    return raised is not None and id(error) in _ids(raised, with_context=True)


def _ids(error: BaseException, with_context: bool) -> set[int]:
    """Of the error and of those that it holds, or was raised from."""
    found, left = set[int](), [error]
    while left:
        if id(each := left.pop()) not in found:
            found.add(id(each))
            left += _linked(each, with_context)
    return found


def _linked(error: BaseException, with_context: bool) -> Iterator[BaseException]:
    links = [*leaves_of(error), error.__cause__, error.__context__ if with_context else None]
    return (each for each in links if isinstance(each, BaseException))
