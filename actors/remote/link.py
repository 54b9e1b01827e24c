"""A process's connection to whichever process leads. It sends a call again until it is answered."""

import concurrent.futures
import contextlib
import itertools
import os
import threading
import time
from pathlib import Path
from typing import Protocol

import msgspec

from ...eventlog.errors import GraphError
from ...eventlog.limits import out_of_memory
from ...eventlog.replica.protocol import Leased
from ..protocol import wire as p
from ..runtime.logs import logger
from ..runtime.replies import Replies, Reply
from ..runtime.sockets import Garbled, NoMemory, Peer, dial
from ..runtime.threads import spawn_thread
from ..store.opening import explained, not_shared, opening_lock

_RETRY_SECONDS = 0.02
# A dead leader's socket and lock do not go in the same instant.
_LOCKED_PATIENCE_SECONDS = 0.5
_RETRY_SECONDS_AFTER_AN_ERROR = 0.5
_JOIN_SECONDS = 1.0
# A write may be what ends each leader, as when the system kills it for its memory.
MAX_LEADERS_TRIED = 10


class PendingCall(msgspec.Struct, eq=False):
    """`reply` gets the answer's MessagePack."""

    number: int
    request: p.Request
    packed: bytearray
    reply: Reply
    leaders_lost: int = 0


class Owner(Protocol):
    """Says what the process does while nobody leads. All run on the link's thread."""

    def wants_to_lead(self) -> bool: ...

    def answer_from_log(self, calls: list[PendingCall]) -> list[PendingCall]:
        """Settle what takes no writer. Returns the calls for `write_alone`."""
        ...

    def write_alone(self, calls: list[PendingCall]) -> None:
        """Become the writer, for these calls or for good. It runs under the opening lock."""
        ...


class Link:
    def __init__(self, directory: Path, replies: Replies, owner: Owner) -> None:
        # On the monotonic clock, when the last leader went.
        self.lost_at = float("-inf")
        self._directory = directory
        self._replies = replies
        self._owner = owner
        self._numbers = itertools.count()
        self._changed = threading.Condition()
        self._calls: dict[Reply, PendingCall] = {}
        self._by_number: dict[int, Reply] = {}
        self._channel: Peer | None = None
        self._is_greeted = False
        self._locked_since: float | None = None
        self._last_error: str | None = None
        self._thread: threading.Thread | None = None

    @property
    def has_met_a_leader(self) -> bool:
        return self._is_greeted or self.lost_at > 0

    def start(self, request: p.Request) -> Reply:
        """Does not block. The first call starts the link's thread."""
        self._replies.check()
        number = next(self._numbers)
        try:
            packed = p.pack(p.Numbered(number, request))
        except MemoryError:
            raise out_of_memory("this process", "the call") from None
        with self._changed:
            self._thread = self._thread or spawn_thread(self._run, "link")
            reply = self._replies.new()
            self._calls[reply] = PendingCall(number, request, packed, reply)
            self._by_number[number] = reply
            if self._channel is not None and self._is_greeted:
                self._channel.send(packed)
            self._changed.notify_all()
        return reply

    def settle(self, reply: Reply, value: object) -> PendingCall | None:
        with self._changed:
            if call := self._calls.pop(reply, None):
                del self._by_number[call.number]
        self._replies.settle(reply, value)
        return call

    def withdraw(self, reply: Reply) -> None:
        """Give up a `JoinDrive`."""
        if call := self.settle(reply, None):
            with self._changed:
                if self._channel is not None and self._is_greeted:
                    self._channel.send(p.pack(p.Numbered(call.number, p.LeaveDrive())))

    def close(self, grace: float, error: GraphError) -> None:
        """Writes that are under way get `grace` seconds. Everyone else gets the error."""
        try:
            writes = [call.reply for call in self._open() if isinstance(call.request, p.Submit)]
            concurrent.futures.wait(writes, min(grace, threading.TIMEOUT_MAX))
        finally:
            self._replies.end(error)
            with self._changed:
                self._calls.clear()
                self._by_number.clear()
                if self._channel is not None:
                    self._channel.hang_up()
                self._changed.notify_all()
        if self._thread not in (None, threading.current_thread()):
            self._thread.join(_JOIN_SECONDS)

    def _open(self) -> list[PendingCall]:
        with self._changed:
            return list(self._calls.values())

    def _has_ended(self) -> bool:
        return self._replies.ended_with is not None

    def _run(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(
                    lambda: self._has_ended() or self._calls or self._owner.wants_to_lead()
                )
            if self._has_ended():
                return
            try:
                pause = self._try_once()
            except Exception as error:
                self._fail_all(error)
                pause = _RETRY_SECONDS_AFTER_AN_ERROR
            with self._changed:
                if pause and not self._has_ended():
                    self._changed.wait(pause)

    def _try_once(self) -> float:
        """Talk to a leader until it goes, or do without one. Returns how long to pause."""
        with explained(self._directory):
            channel = dial(self._directory)
            if channel is None:
                calls = self._owner.answer_from_log(self._open())
                if not (calls or self._owner.wants_to_lead()):
                    return _RETRY_SECONDS
                with opening_lock(self._directory):
                    channel = dial(self._directory)
                    if channel is None:
                        return self._write_alone(calls)
        self._locked_since = None
        with contextlib.closing(channel):
            return self._talk(channel)

    def _write_alone(self, calls: list[PendingCall]) -> float:
        try:
            self._owner.write_alone(calls)
        except GraphError as error:
            if error.reason != "log_locked" or isinstance(error, Leased):
                raise
            self._locked_since = self._locked_since or time.monotonic()
            if time.monotonic() < self._locked_since + _LOCKED_PATIENCE_SECONDS:
                return _RETRY_SECONDS
            self._locked_since = None
            raise not_shared(self._directory) from None
        self._locked_since = None
        return 0.0

    def _talk(self, channel: Peer) -> float:
        with self._changed:
            if self._has_ended():
                return 0.0
            self._channel = channel
        try:
            self._greet(channel)
            while True:
                number, value = _next_answer(channel)
                if reply := self._by_number.get(number):
                    self.settle(reply, value)
        except (EOFError, OSError):
            self.lost_at = time.monotonic()
            if self._is_greeted:
                self._count_loss()
            return 0.0 if self._is_greeted else _RETRY_SECONDS
        except Garbled as error:
            raise self._mismatch(f"sent a message that this one cannot read ({error})") from None
        finally:
            with self._changed:
                self._channel, self._is_greeted = None, False

    def _count_loss(self) -> None:
        for call in self._open():
            call.leaders_lost += 1
            if isinstance(call.request, p.Submit) and call.leaders_lost == MAX_LEADERS_TRIED:
                message = (
                    f"{MAX_LEADERS_TRIED} leaders in a row ended before they answered this call "
                    f"of {len(call.packed):,} bytes. See why they ended, and read the graph."
                )
                self.settle(call.reply, GraphError("call_abandoned", message))

    def _greet(self, channel: Peer) -> None:
        hello = channel.receive(p.Hello, p.MAX_HELLO_BYTES)
        if hello.protocol != p.PROTOCOL:
            raise self._mismatch(
                f"is process {hello.pid}, with protocol {hello.protocol} and not {p.PROTOCOL}"
            )
        if hello.is_full:
            raise GraphError(
                "too_many_clients",
                f"the leader of the log at {self._directory} has as many clients as it takes. "
                "Share one connection among a process's threads, and close those that are done.",
            )
        has_lost = self.has_met_a_leader and self._owner.wants_to_lead()
        with self._changed:
            channel.send(p.pack(p.Hello(p.PROTOCOL, os.getpid(), has_lost_a_leader=has_lost)))
            for call in self._calls.values():
                channel.send(call.packed)
            self._is_greeted, self._last_error = True, None

    def _mismatch(self, how: str) -> GraphError:
        return GraphError(
            "release_mismatch",
            f"the leader of the log at {self._directory} {how}. Run the same release of "
            "graphfold in all processes: stop the old ones before the new ones start.",
        )

    def _fail_all(self, cause: Exception) -> None:
        error = cause
        if isinstance(error, MemoryError):
            error = out_of_memory("this process", "the call")
        elif not isinstance(error, GraphError):
            error = GraphError(
                "takeover_failed", f"this process cannot become the log's writer: {cause!r}."
            )
            error.__cause__ = cause
        calls = self._open()
        if not (calls or self._has_ended() or self._last_error == error.message):
            logger.error("%s", error)  # No caller hears of it.
        self._last_error = error.message
        for call in calls:
            self.settle(call.reply, error)


def _next_answer(channel: Peer) -> tuple[int, bytes | GraphError]:
    try:
        answer = channel.receive(p.Response, p.MAX_ANSWER_BYTES)
    except NoMemory as lost:
        return lost.number, out_of_memory("this process", f"an answer of {lost.size:,} bytes")
    return answer.number, GraphError(*answer.refusal) if answer.refusal else answer.value
