"""The error for a library that is not installed."""

from collections.abc import Generator
from contextlib import contextmanager


@contextmanager
def needs_extra(extra: str) -> Generator[None]:
    """Adds the install command to an ImportError from the imports inside."""
    try:
        yield
    except ImportError as error:
        raise ImportError(
            f"{error}. This needs graphfold's {extra} extra. "
            f"In a clone of graphfold, run: pip install '.[{extra}]'",
            name=error.name,
        ) from error
