"""Whether one graph's history could have happened, by the rules that the store applies."""

from collections.abc import Callable
from contextlib import suppress

from ...eventlog.errors import CorruptLog, Erased, GraphError, corrupt
from ...eventlog.events import ContentErased, Event, IntentClaimed, tag_of
from ...eventlog.frames import Frame
from ..content.failures import ReadPayload
from ..content.values import Heads, prompt_of
from ..state.apply import apply_event
from ..state.checks import rules
from ..state.checks.claims import holds_of
from ..state.checks.erasure import ContentOwners
from ..state.checks.refusals import inconsistent
from ..state.graph import GraphState
from ..state.inputs import claimed_inputs

# The position of the event that erased the payload at a position, if its row names one.
ErasedAt = Callable[[int], int | None]


class Judge:
    """Takes a graph's frames in order. `erased_at` is needed only if one of them erases."""

    def __init__(self, graph_id: str, read: ReadPayload, erased_at: ErasedAt | None) -> None:
        self.state = GraphState(graph_id)
        # Hold → the position of the claim that took it.
        self.holds: dict[bytes, int] = {}
        self._read = read
        self._heads: Heads = {}
        self._erased_at = erased_at
        self._owners = None if erased_at is None else ContentOwners(self.state)
        self._erasable: tuple[str | None, set[int]] | None = None

    def add(self, frame: Frame, limit: int) -> None:
        """Raise CorruptLog for the first event before `limit` that breaks a rule."""
        for position, event in enumerate(frame.events, frame.position):
            if position >= limit:
                return
            try:
                self._admit(event, position, frame.time)
            except (GraphError, LookupError) as error:
                what = f"the {tag_of(event)} event of graph {frame.graph_id!r}"
                raise as_damage(position, error, f"{what} could not have happened") from None

    def finish(self) -> None:
        try:
            rules.check_complete(self.state)
        except GraphError as error:
            what = f"graph {self.state.graph_id!r} ends too early"
            raise as_damage(self.state.position, error, what) from None

    def _admit(self, event: Event, position: int, time: float) -> None:
        state = self.state
        rules.check(state, event, time, self.holds.__contains__)
        if type(event) is IntentClaimed:
            self.holds.update(dict.fromkeys(holds_of(state, event), position))
            apply_event(state, event, position, time)
            node, claim = state.claimed(event.work_id)
            # Its digest is all that is left of a prompt whose parts were erased.
            with suppress(Erased):
                prompt_of(node, claim, claimed_inputs(state, event.inputs), self._read, self._heads)
        else:
            if type(event) is ContentErased:
                self._check_erasure(event, position)
            apply_event(state, event, position, time)
        if self._owners is not None:
            self._owners.add(event, position)
            if type(event) is not ContentErased:
                self._erasable = None

    def _check_erasure(self, event: ContentErased, position: int) -> None:
        assert self._owners is not None and self._erased_at is not None
        # A large forget takes several events in a row.
        if self._erasable is None or self._erasable[0] != event.work_id:
            self._erasable = event.work_id, set(self._owners.to_erase(event.work_id))
        for listed in event.positions:
            if listed not in self._erasable[1]:
                raise inconsistent(f"position {listed} is not content of what was forgotten")
            if self._erased_at(listed) != position:
                raise corrupt(listed, f"its payload is not marked as erased at position {position}")


def as_damage(position: int, error: Exception, what: str = "its frame is invalid") -> CorruptLog:
    reason = error.reason if isinstance(error, GraphError) else "unknown_id"
    if reason == "log_busy":
        raise error
    if isinstance(error, CorruptLog):
        return error
    if reason == "log_unreadable":
        what = "LMDB cannot read on from there"
    # The last sentence is advice for a live caller.
    cause = str(error).rsplit(". ", 1)[0].rstrip(".")
    return corrupt(position, f"{what} ({reason}: {cause})")
