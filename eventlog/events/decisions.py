"""The events of people's decisions."""

from .parts import Amount, Stored


class ApprovalRequested(Stored, frozen=True, tag="approval_requested"):
    work_id: str


class Decision(Stored, frozen=True):
    """A person's decision on one work item."""

    work_id: str
    by: str | None = None
    reason: str = ""


class Approved(Decision, frozen=True, tag="approved"):
    pass


class Rejected(Decision, frozen=True, tag="rejected"):
    """Followed by the update that stops the work."""


class ReplayConfirmed(Decision, frozen=True, tag="replay_confirmed"):
    pass


class Retried(Decision, frozen=True, tag="retried"):
    pass


class Resolved(Decision, frozen=True, tag="resolved"):
    """Followed by the terminal that the person gave."""


class GraphPaused(Stored, frozen=True, tag="graph_paused"):
    by: str | None = None
    reason: str = ""


class GraphWoken(Stored, frozen=True, tag="graph_woken"):
    by: str | None = None
    reason: str = ""


class BudgetSet(Stored, frozen=True, tag="budget_set"):
    """All of the graph's limits from here on."""

    limits: tuple[Amount, ...]
    by: str | None = None
    reason: str = ""
