"""Reading content that may have been erased."""

from collections.abc import Callable
from typing import TypeVar

from ...eventlog.errors import Erased, Removal

T = TypeVar("T")


def unless_erased(load: Callable[[], T]) -> tuple[T | None, Removal | None]:
    """What `load` returns, or else the erasure that took its content."""
    try:
        return load(), None
    except Erased as error:
        return None, error.removal


def erased_note(removal: Removal) -> str:
    return f"erased {removal.describe()}"
