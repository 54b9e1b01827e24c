"""What a leader and the other processes say to each other.

Each side begins with a `Hello`. Then the client sends numbered requests, and the leader a
`Response` to each, in any order. A message is MessagePack.
"""

import os
import time
from functools import cache
from itertools import chain
from typing import Annotated, Any, TypeVar, get_args

import msgspec

from ...eventlog.events import Stored
from ...eventlog.limits import MAX_CALL_BYTES, message_too_large
from ...eventlog.storage.pruning import Prune
from ...projections.content.failures import Failure
from .commands import Command, HostCommand

T = TypeVar("T")

# Raise it with any change to a message, or to a command or result that one carries.
PROTOCOL = 2
MAX_HELLO_BYTES = 1 << 10
MAX_REQUEST_BYTES = MAX_CALL_BYTES
MAX_ANSWER_BYTES = 1 << 30

_RECEIPT_BYTES = 24
# The most that MessagePack takes for a number, or to say what follows.
_HEAD_BYTES = 9

_encoder = msgspec.msgpack.Encoder()


class Hello(msgspec.Struct, frozen=True):
    """The one message that every release must be able to read.

    `has_lost_a_leader` is a follower's. It asks the next leader to recover, even a newcomer.
    """

    protocol: int
    pid: int
    is_full: bool = False
    has_lost_a_leader: bool = False


class _Request(msgspec.Struct, frozen=True, tag=True, forbid_unknown_fields=True):
    pass


class Submit(_Request, frozen=True):
    """A command for each graph, whose result is a list.

    It takes effect once for its `receipt`, however many leaders it is sent to.
    """

    graph_ids: list[str]
    command: HostCommand
    wakes: bool
    receipt: (
        Annotated[bytes, msgspec.Meta(min_length=_RECEIPT_BYTES, max_length=_RECEIPT_BYTES)] | None
    ) = None
    # Each id is that of a run, and means its latest graph.
    by_run: bool = False


class JoinDrive(_Request, frozen=True):
    graph_id: str


class LeaveDrive(_Request, frozen=True):
    """Withdraws the `JoinDrive` of the same number, and gets no answer."""


class Summarize(_Request, frozen=True):
    graph_id: str


class Recover(_Request, frozen=True):
    pass


class Ping(_Request, frozen=True):
    pass


Request = Submit | Prune | JoinDrive | LeaveDrive | Summarize | Recover | Ping


class Numbered(msgspec.Struct, frozen=True, array_like=True):
    number: int
    request: Request


class Response(msgspec.Struct, frozen=True, array_like=True):
    """`value` is MessagePack. A `refusal` is the reason and message of a GraphError."""

    number: int
    value: bytes = b""
    refusal: tuple[str, str] | None = None


def pack(message: Hello | Numbered | Response) -> bytearray:
    """Its room is taken first, since msgspec can crash when its own buffer cannot grow."""
    packed = bytearray(check_size(message))
    _encoder.encode_into(message, packed)
    return packed


def check_size(message: Hello | Numbered | Response) -> int:
    """Returns a little more than it takes."""
    size = _size_of(message)
    if isinstance(message, Numbered) and size > MAX_REQUEST_BYTES:
        raise message_too_large("the call", MAX_REQUEST_BYTES)
    if size > MAX_ANSWER_BYTES:
        remedy = "Read the graph with summary() and list_work()."
        raise message_too_large("the answer", MAX_ANSWER_BYTES, remedy)
    return size


def new_receipt() -> bytes:
    """The log drops old receipts by their first 8 bytes."""
    return int(time.time()).to_bytes(8) + os.urandom(_RECEIPT_BYTES - 8)


def encode_value(value: object) -> bytes:
    return msgspec.msgpack.encode(value, enc_hook=_parts_of)


def decode_value(data: bytes, kind: type[T]) -> T:
    return _decoder(kind).decode(data)


def decode_results(data: bytes, command: Command[T]) -> list[T]:
    return decode_value(data, list[result_type(type(command))])


def result_type(command: type) -> Any:
    """A command's class names its result as the parameter of its base."""
    return get_args(vars(command)["__orig_bases__"][0])[0]


def _size_of(value: Any) -> int:
    if isinstance(value, (bytes, str)):
        return _HEAD_BYTES + len(value.encode() if isinstance(value, str) else value)
    if isinstance(value, Stored):  # An event holds no content, and an update has many.
        return len(_encoder.encode(value))
    if isinstance(value, msgspec.Struct):
        return _size_of_names(type(value)) + sum(map(_size_of, msgspec.structs.astuple(value)))
    parts: Any = value
    if isinstance(value, dict):
        parts = chain(parts, parts.values())
    elif not isinstance(value, (list, tuple, set, frozenset)):
        return _HEAD_BYTES
    return _HEAD_BYTES + sum(map(_size_of, parts))


@cache
def _size_of_names(kind: type[msgspec.Struct]) -> int:
    config = kind.__struct_config__
    return _size_of((config.tag_field, config.tag, *kind.__struct_encode_fields__))


@cache
def _decoder(kind: Any) -> msgspec.msgpack.Decoder[Any]:
    return msgspec.msgpack.Decoder(kind, dec_hook=lambda _, parts: Failure(*parts))


def _parts_of(failure: Failure) -> tuple[str, str, str]:
    return failure.type, failure.message, failure.traceback
