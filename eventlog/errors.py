"""The one error type that callers need to know."""

from datetime import UTC, datetime, timedelta

import msgspec

# The end of the year 9999. A host's clock may say more.
_LAST_DATE = 253_402_300_799


class GraphError(Exception):
    """Base of every graphfold error.

    `reason` is a stable snake_case code to branch on. The message names the item and the remedy.
    """

    def __init__(self, reason: str, message: str) -> None:
        super().__init__(reason, message)
        self.reason = reason
        self.message = message

    def __str__(self) -> str:
        return self.message


class CorruptLog(GraphError):
    def __init__(
        self, position: int, problem: str, remedy: str = "Restore it from a backup."
    ) -> None:
        super().__init__(
            "log_corrupt", f"the log is damaged at position {position}: {problem}. {remedy}"
        )
        self.position = position
        self.problem = problem
        self.args = (position, problem, remedy)


def corrupt(position: int, problem: str) -> CorruptLog:
    return CorruptLog(position, problem)


class Removal(msgspec.Struct, frozen=True):
    """The logged event that erased content or pruned a graph."""

    position: int
    time: float
    by: str | None
    reason: str

    def describe(self) -> str:
        """Who, when and why, to follow the word "erased" or "pruned"."""
        when = datetime.fromtimestamp(0, UTC) + timedelta(seconds=min(self.time, _LAST_DATE))
        who = "" if self.by is None else f"by {self.by} "
        why = f" ({self.reason})" if self.reason else ""
        return f"{who}at {when:%Y-%m-%d %H:%M:%S} UTC{why}"


class Erased(GraphError):
    def __init__(self, position: int, removal: Removal) -> None:
        super().__init__(
            "content_erased",
            f"the content at position {position} was erased {removal.describe()}. "
            "Only an earlier backup has it.",
        )
        self.position = position
        self.removal = removal
        self.args = (position, removal)


class Pruned(GraphError):
    def __init__(self, graph_id: str, removal: Removal) -> None:
        super().__init__(
            "graph_pruned",
            f"graph {graph_id!r} was pruned {removal.describe()}. "
            "Its history is in the archive, if one was made. New work needs a new graph id.",
        )
        self.graph_id = graph_id
        self.removal = removal
        self.args = (graph_id, removal)
