"""How a check fails."""


class Violation(AssertionError):
    def __init__(self, rule, detail):
        super().__init__(f"{rule}: {detail}")
        self.rule = rule


def require(holds, rule, *detail):
    """The detail is put into words only on a failure, since most of a run is checks that pass."""
    if not holds:
        raise Violation(rule, " ".join(map(str, detail)))
