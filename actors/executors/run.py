"""What an agent is called with."""

import threading
from collections.abc import Awaitable, Mapping
from typing import Any, Generic, TypeVar, cast

from ...projections.content.failures import Failure
from .activation import Activation

T = TypeVar("T")


class _LoadedOnUse(Generic[T]):
    """Python 3.11's `cached_property` would make all runs wait on one lock."""

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, run: "Run | None", owner: type) -> T:
        if run is None:  # Tools such as `mock.create_autospec` look at the class.
            return cast("T", self)
        attributes = vars(run)
        value = attributes[self._name] = getattr(attributes["_activation"], self._name)
        return value


class Run:
    """`run_id` is the same in every attempt, so it serves as an idempotency key."""

    instruction = _LoadedOnUse[str]()
    args = _LoadedOnUse[Any]()
    # Name in `after` → whole output, for inputs that completed, in order.
    inputs = _LoadedOnUse[Mapping[str, Any]]()
    # Name → error, for the inputs of an all_settled join that did not.
    failures = _LoadedOnUse[dict[str, Failure]]()
    prompt = _LoadedOnUse[str]()
    # The value and the key of an item of `each` work.
    item = _LoadedOnUse[Any]()
    key = _LoadedOnUse[str | None]()

    def __init__(self, activation: Activation) -> None:
        self.graph_id = activation.graph_id
        self.work_id = activation.work_id
        self.run_id = activation.run_id
        self.attempt = activation.attempt
        self._activation = activation

    @property
    def cancelled(self) -> threading.Event:
        """Set when the run should stop: on a stop, a timeout, a pause or a close."""
        # Made on first use, since most runs never need one. `setdefault` settles a race.
        attributes = vars(self)
        return attributes.get("_cancelled") or attributes.setdefault(
            "_cancelled", threading.Event()
        )

    def emit(self, value: object, key: str | None = None, partial: bool = False) -> Awaitable[None]:
        """Commit a value before the run ends. With a `key`, it feeds `each` work.

        A thread waits here if the log falls behind. An async agent awaits the result for that.
        """
        return self._activation.emit(value, key, partial)

    def note(self, value: object) -> Awaitable[None]:
        """Log a value, such as a cost, that is never routed."""
        return self._activation.note(value)

    def __repr__(self) -> str:
        return f"<Run: attempt {self.attempt} of {self.work_id!r} in graph {self.graph_id!r}>"
