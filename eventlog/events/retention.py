"""The events of erasing, pruning and copying."""

from typing import Annotated, ClassVar

import msgspec

from .parts import Stored


class ContentErased(Stored, frozen=True, tag="content_erased"):
    """The payloads at these positions were erased: the work's or, with no work, the graph's."""

    work_id: str | None
    positions: tuple[int, ...]
    by: str | None = None
    reason: str = ""


class Copied(Stored, frozen=True, tag="copied"):
    """The log is a copy, and this work may have gone further in the original.

    With no `work_ids` it is a graph's first event in the copy, and means all that has not ended
    well. With them, it follows the update by which such work, or the supervisor, added those.
    """

    work_ids: tuple[str, ...] = ()


class Span(Stored, frozen=True):
    """Consecutive positions of a pruned graph, and the hash of the frame before them.

    That hash is left out if the frame before was pruned earlier.
    """

    position: int
    count: int
    previous_hash: bytes | None


class GraphPruned(Stored, frozen=True, tag="graph_pruned"):
    """A graph's last event, alone in its frame, and all that stays of it.

    `digest` is the SHA-256 of the hashes of its frames, in order.
    """

    spans: tuple[Span, ...]
    digest: bytes
    by: str | None = None
    reason: str = ""

    kept: ClassVar[tuple["Kept", ...]] = ()


class Kept(Stored, frozen=True):
    """A key of the lookups table, and a count in decimal digits."""

    key: bytes
    count: Annotated[str, msgspec.Meta(pattern="^[0-9]{1,400}$")]


class GraphPruned3(GraphPruned, frozen=True, tag="graph_pruned_3"):
    """Of a graph whose spending or whose messages' keys must outlast it."""

    kept: tuple[Kept, ...] = ()  # pyright: ignore
