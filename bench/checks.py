"""Checks that a measured run did its work."""


class BenchError(Exception):
    """The run cannot give a figure worth reporting."""


def expect(what: str, found: object, expected: object) -> None:
    if found != expected:
        raise BenchError(f"{what}: expected {expected!r}, found {found!r}")
