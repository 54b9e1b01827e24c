"""The leader's side: it hands other processes' calls to its own actors."""

import contextlib
import os
import threading
import time
from collections.abc import Callable
from functools import partial

from ...eventlog.errors import GraphError
from ...eventlog.limits import check_id, out_of_memory
from ..engine import Engine
from ..protocol import wire as p
from ..runtime.logs import logger
from ..runtime.replies import Reply
from ..runtime.sockets import Garbled, NoMemory, Peer, ServerSocket
from ..runtime.threads import spawn_thread
from ..store.opening import opening_lock
from .reminder import Reminder

MAX_CLIENTS = 512
# With this many calls unanswered, waits apart, a client is not read until it takes an answer.
MAX_OPEN_CALLS = 64
MAX_OPEN_WAITS = 100_000
_ACCEPT_RETRY_SECONDS = 0.05


class Server:
    """Make it under the opening lock, and close it after its engine."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._lock = threading.Lock()
        self._channels: set[Peer] = set()
        self._is_closed = False
        self._has_recovered = False
        self._reminder = Reminder(engine.log, engine.settings)
        engine.on_recover = self._reminder.cancel
        self._listener = ServerSocket(engine.log.path)
        try:
            self._reminder.start()
            self._accepting = spawn_thread(self._accept, "accept")
        except BaseException:
            self._reminder.cancel()
            self._listener.close()
            raise

    def take_over(self) -> None:
        """Go on, once, with the work of the leader before. Opening alone starts no work."""
        with self._lock:
            has_recovered, self._has_recovered = self._has_recovered, True
        if not has_recovered:
            logger.info("took over the log at %s", self._engine.log.path)
            self._engine.calls.submit(self._recover)

    def close(self) -> None:
        """Clients send what is unanswered to the next leader."""
        with self._lock:
            if self._is_closed:
                return
            self._is_closed = True
        self._reminder.cancel()
        with contextlib.suppress(OSError), opening_lock(self._engine.log.path):
            self._listener.remove()
        self._listener.stop()
        self._accepting.join()
        self._listener.close()
        for channel in self._channels.copy():
            channel.hang_up()

    def _recover(self) -> None:
        try:
            self._engine.submit(p.Recover())
        except GraphError as error:
            if self._engine.is_leader:
                logger.error("cannot recover after a takeover: %s", error)

    def _accept(self) -> None:
        while True:
            channel = None
            try:
                if (channel := self._listener.accept()) is None:
                    return
                is_full = len(self._channels) >= MAX_CLIENTS
                channel.send_now(p.pack(p.Hello(p.PROTOCOL, os.getpid(), is_full)))
                if not is_full:
                    self._channels.add(channel)
                    spawn_thread(partial(self._serve, channel), "client")
                    continue
            except (OSError, GraphError):  # Out of descriptors or threads. Clients try again.
                time.sleep(_ACCEPT_RETRY_SECONDS)
            if channel is not None:
                self._drop(channel)

    def _serve(self, channel: Peer) -> None:
        session = _Session(self._engine, channel)
        try:
            hello = channel.receive(p.Hello, p.MAX_HELLO_BYTES)
            if hello.protocol == p.PROTOCOL:
                if hello.has_lost_a_leader:
                    self.take_over()
                while True:
                    session.take_next()
        except (EOFError, OSError):
            pass
        except Garbled as error:
            logger.warning("dropped a client whose message makes no sense: %.200s", error)
        finally:
            session.leave_all()
            self._drop(channel)

    def _drop(self, channel: Peer) -> None:
        self._channels.discard(channel)
        channel.close()


class _Session:
    """One client's calls. They start on its receiving thread, and end on its sending one."""

    def __init__(self, engine: Engine, channel: Peer) -> None:
        self._engine = engine
        self._channel = channel
        self._room = threading.Semaphore(MAX_OPEN_CALLS)
        self._waits: dict[int, Callable[[], object]] = {}

    def take_next(self) -> None:
        try:
            call = self._channel.receive(p.Numbered, p.MAX_REQUEST_BYTES)
        except NoMemory as lost:
            who = f"the log's leader, process {os.getpid()},"
            self._refuse(lost.number, out_of_memory(who, f"a call of {lost.size:,} bytes"))
            return
        if isinstance(call.request, p.LeaveDrive):
            self._leave(call.number)
            return
        if call.number in self._waits:
            raise Garbled("its number is taken")
        self._room.acquire()
        try:
            reply = self._start(call)
        except GraphError as refusal:
            if self._engine.replies.ended_with is not None:
                self._room.release()
                return
            reply = Reply()
            reply.set_exception(refusal)
        if is_wait := call.number in self._waits:
            self._room.release()
        answer = partial(self._answer, call, reply, is_wait)
        reply.add_done_callback(lambda _: self._channel.on_sender(answer))

    def leave_all(self) -> None:
        for number in self._waits.copy():
            self._leave(number)

    def _start(self, call: p.Numbered) -> Reply:
        if not isinstance(call.request, p.JoinDrive):
            return self._engine.start(call.request)
        if len(self._waits) >= MAX_OPEN_WAITS:
            raise GraphError(
                "too_many_waits",
                f"this process already has {MAX_OPEN_WAITS:,} calls of reconcile_and_wait in "
                "progress. Work runs without one.",
            )
        graph_id = check_id(call.request.graph_id, "the graph id")
        reply, self._waits[call.number] = self._engine.join(graph_id)
        return reply

    def _leave(self, number: int) -> None:
        if leave := self._waits.pop(number, None):
            leave()

    def _answer(self, call: p.Numbered, reply: Reply, is_wait: bool) -> None:
        if is_wait and self._waits.pop(call.number, None) is None:
            return
        try:
            value = reply.result()() if is_wait else reply.result()
            if not (isinstance(call.request, p.Submit) and call.request.receipt):
                value = p.encode_value(value)
            self._channel.send_now(p.pack(p.Response(call.number, value)))
        except MemoryError:
            self._refuse(call.number, out_of_memory("the log's leader", "the answer"))
        except GraphError as refusal:
            if not self._is_for_the_next_leader(call, refusal):
                self._refuse(call.number, refusal)
        finally:
            if not is_wait:
                self._room.release()

    def _refuse(self, number: int, refusal: GraphError) -> None:
        message = refusal.message.encode(errors="backslashreplace").decode()
        self._channel.send_now(p.pack(p.Response(number, b"", (refusal.reason, message))))

    def _is_for_the_next_leader(self, call: p.Numbered, refusal: GraphError) -> bool:
        # A write under which an actor failed might make every leader fail in turn.
        if refusal.reason == "actor_failed":
            return not isinstance(call.request, p.Submit)
        return refusal.reason == "system_closed" or self._engine.replies.ended_with is not None
