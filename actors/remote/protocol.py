"""What a leader and the other processes say to each other.

Each side begins with a `Hello`. Then the client sends `Call`s, and the leader sends an `Answer` to
each, in any order. A message is a CRC-32 and MessagePack.
"""

import os
import time
import zlib
from functools import cache
from typing import Annotated, Any, TypeVar, get_args

import msgspec

from ...eventlog.errors import GraphError
from ...eventlog.storage.pruning import Prune
from ...projections.content.failures import Failure
from ..store.commands import Command, HostCommand

T = TypeVar("T")

# Raise it with any change to a message, or to a command or result that one carries.
PROTOCOL = 1
MAX_HELLO_BYTES = 1 << 10
MAX_REQUEST_BYTES = 128 << 20
MAX_ANSWER_BYTES = 1 << 30

_CHECKSUM_BYTES = 4
_RECEIPT_BYTES = 24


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


class Write(_Request, frozen=True):
    """It takes effect once for its `receipt`, however many leaders it is sent to."""

    graph_ids: list[str]
    command: HostCommand
    wakes: bool
    receipt: Annotated[bytes, msgspec.Meta(min_length=_RECEIPT_BYTES, max_length=_RECEIPT_BYTES)]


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


Request = Write | Prune | JoinDrive | LeaveDrive | Summarize | Recover | Ping


class Call(msgspec.Struct, frozen=True, array_like=True):
    number: int
    request: Request


class Answer(msgspec.Struct, frozen=True, array_like=True):
    """`value` is MessagePack. A `refusal` is the reason and message of a GraphError."""

    number: int
    value: bytes = b""
    refusal: tuple[str, str] | None = None


class Garbled(Exception):
    """What arrived is no message of this protocol."""


def pack(message: Hello | Call | Answer) -> bytes:
    data = msgspec.msgpack.encode(message)
    return zlib.crc32(data).to_bytes(_CHECKSUM_BYTES) + data


def unpack(packed: bytes, kind: type[T]) -> T:
    data = memoryview(packed)[_CHECKSUM_BYTES:]
    if zlib.crc32(data).to_bytes(_CHECKSUM_BYTES) != packed[:_CHECKSUM_BYTES]:
        raise Garbled("its checksum is wrong")
    try:
        return _decoder(kind).decode(data)
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise Garbled(str(error)) from None


def check_size(packed: bytes, limit: int, what: str, remedy: str) -> bytes:
    if len(packed) > limit:
        raise GraphError(
            "message_too_large",
            f"{what} has {len(packed):,} bytes, over the limit of {limit:,} between processes. "
            + remedy,
        )
    return packed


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


@cache
def _decoder(kind: Any) -> msgspec.msgpack.Decoder[Any]:
    return msgspec.msgpack.Decoder(kind, dec_hook=lambda _, parts: Failure(*parts))


def _parts_of(failure: Failure) -> tuple[str, str, str]:
    return failure.type, failure.message, failure.traceback
