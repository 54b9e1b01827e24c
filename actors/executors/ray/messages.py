"""What passes between a host, its owner and the workers of a Ray cluster.

An owner outlives its host, and the next host may have other code. So what hosts and owners exchange
is MessagePack and plain tuples.
"""

from typing import Any, NamedTuple, get_args

import msgspec

from ....eventlog.events import TERMINALS
from ....projections.content.journal import Recorded
from ....projections.content.reports import Report
from ...protocol.run_messages import End, Interrupted, Request
from ...run.channel import BYTES_PER_EVENT


class AttemptKey(NamedTuple):
    graph_id: str
    work_id: str
    run_id: str
    attempt: int


class RemoteAgent(msgspec.Struct, frozen=True):
    """A pickled function, and the options of the Ray task that runs it."""

    name: str
    code: bytes
    options: dict[str, Any]


class _Order(msgspec.Struct, frozen=True, array_like=True):
    pass


class StartAttempt(_Order, frozen=True, tag="start"):
    """`content` stays pickled until it reaches a worker, which runs the same graphfold."""

    key: AttemptKey
    agent: str
    content: bytes


class Follow(_Order, frozen=True, tag="follow"):
    """Send this host all of the attempt's requests that are not known to be durable."""

    key: AttemptKey


class PassReply(_Order, frozen=True, tag="answer"):
    """The reply to the attempt's request of that number. `error` is a reason and a message.

    A value of another type is pickled, as `Start.content` is.
    """

    key: AttemptKey
    number: int
    value: Recorded | bool | bytes | None = None
    error: tuple[str, str] | None = None


class StopAttempt(_Order, frozen=True, tag="stop"):
    """Tell the attempt to stop, and kill its worker if it has not after that many seconds."""

    key: AttemptKey
    kill_after: float


class Release(_Order, frozen=True, tag="release"):
    """The log has no more use for the attempt. If it still runs, its worker is killed."""

    key: AttemptKey


class Retire(_Order, frozen=True, tag="retire"):
    """Exit once nothing is held."""


class Leave(_Order, frozen=True, tag="leave"):
    """This host wants no more pages."""


Order = StartAttempt | Follow | PassReply | StopAttempt | Release | Retire | Leave
encode_orders = msgspec.msgpack.encode
decode_orders = msgspec.msgpack.Decoder(list[Order]).decode

# A run's request: the name of its type, its fields, and whether the run waits for the reply.
Packed = tuple[str, bytes, bool]
# Requests, each with its attempt's key and its number in that attempt.
Page = list[tuple[tuple[str, str, str, int], int, Packed]]

_DECODERS = {kind.__name__: msgspec.msgpack.Decoder(kind) for kind in get_args(Request)}


def pack(request: Request, wants_reply: bool = False) -> Packed:
    return type(request).__name__, msgspec.msgpack.encode(request), wants_reply


def unpack(packed: Packed) -> Request:
    return _DECODERS[packed[0]].decode(packed[1])


def is_an_end(request: Request) -> bool:
    if isinstance(request, Report):
        return request.facet in TERMINALS
    return isinstance(request, End)


def weight_of(packed: Packed) -> int:
    """A measure for pages that counts both requests and their bytes."""
    return 1 + len(packed[1]) // BYTES_PER_EVENT


INTERRUPTED = pack(Interrupted())
