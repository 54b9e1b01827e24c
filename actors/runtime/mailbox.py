"""An actor's mailbox, and lending a thread to actors that are idle.

Waking a thread costs more than most messages do, and up to 5 ms beside one that computes. So an
agent's thread that would only wait for idle actors takes their turn itself. An actor still gets
its messages one at a time, in order.
"""

import os
import sys
import threading
from collections import deque
from collections.abc import Callable
from contextvars import Context
from queue import SimpleQueue
from typing import Any

# A step takes three, and the end of an item a few more.
_MESSAGES_PER_LOAN = 8
# On a deeper stack, an actor might meet the recursion limit.
_MOST_FRAMES = 100


class _ThisThread(threading.local):
    # Only our own threads: a signal's handler may raise in the midst of anything on the main one.
    may_be_lent = False
    # While it is lent: the mailboxes that it has put something in, and not woken.
    due: "deque[Mailbox] | None" = None


this_thread = _ThisThread()
os.register_at_fork(after_in_child=lambda: setattr(this_thread, "may_be_lent", False))


class Mailbox:
    """What pykka calls an inbox."""

    def __init__(self) -> None:
        # Set while the actor lives.
        self.receive: Callable[[object], None] | None = None
        self._envelopes = deque[Any]()
        self._wakes = SimpleQueue[None]()
        self._is_asleep = False
        # The actor's own thread holds this, except while it waits for a message.
        self._turn = threading.Lock()
        self._turn.acquire()

    def __len__(self) -> int:
        return len(self._envelopes)

    def empty(self) -> bool:
        return not self._envelopes

    def put(self, envelope: object) -> None:
        self._envelopes.append(envelope)
        if (due := this_thread.due) is None:
            self.wake()
        else:
            due.append(self)

    def get(self) -> Any:
        while not self._envelopes:
            self._is_asleep = True
            if not self._envelopes:  # A sender may have looked just before.
                self._turn.release()
                self._wakes.get()
                self._turn.acquire()
            self._is_asleep = False
        return self._envelopes.popleft()

    def wake(self) -> None:
        if self._is_asleep and self._envelopes:
            self._is_asleep = False
            self._wakes.put(None)

    def serve_one(self) -> bool:
        """On this thread, if the actor is idle. pykka's own messages want a reply, and stay."""
        if not (self._is_asleep and self._turn.acquire(blocking=False)):
            return False
        try:
            if self.receive is None or not self._envelopes or self._envelopes[0].reply_to:
                return False
            self.receive(self._envelopes.popleft().message)
            return True
        finally:
            self._turn.release()


class Loan:
    """After its block, this thread handles what the block sent and what follows, `until` then.

    No actor is woken meanwhile, so the block must not wait for one, nor call host code.
    """

    def __init__(self, until: Callable[[], object]) -> None:
        self._until = until
        self._is_made = this_thread.may_be_lent and this_thread.due is None and _has_room()

    def __enter__(self) -> None:
        if self._is_made:
            this_thread.due = deque()

    def __exit__(self, *_: object) -> None:
        if self._is_made and (due := this_thread.due) is not None:
            try:
                Context().run(self._serve, due)
            finally:
                this_thread.due = None
                for mailbox in due:
                    mailbox.wake()

    def _serve(self, due: deque[Mailbox]) -> None:
        for _ in range(_MESSAGES_PER_LOAN):
            if not due or self._until() or not due[0].serve_one():
                return
            due.popleft()


def _has_room() -> bool:
    try:
        sys._getframe(_MOST_FRAMES)  # pyright: ignore[reportPrivateUsage]
    except ValueError:
        return True
    return False
