"""The one error type that callers need to know."""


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
