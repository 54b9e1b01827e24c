"""What all of our actors share: one failure policy, and a way to act on a whole backlog at once."""

import contextlib
from typing import Any, cast

import pykka

from ...eventlog.errors import GraphError
from .logs import logger as logger
from .mailbox import Mailbox
from .replies import Replies
from .threads import no_thread

Address = pykka.ActorRef[Any]

_FLUSH = object()


class BaseActor(pykka.ThreadingActor):
    """If a handler raises, every waiter gets the error and the system does nothing more."""

    # A forgotten close() must not hold up the interpreter's exit.
    use_daemon_thread = True

    def __init__(self, replies: Replies) -> None:
        super().__init__()
        self.replies = replies
        self._flush_is_queued = False

    @staticmethod
    def _create_actor_inbox() -> Any:
        return Mailbox()  # This is pykka's hook for new kinds of actor.

    def on_start(self) -> None:
        cast("Mailbox", self.actor_inbox).receive = self.on_receive

    def _start_actor_loop(self) -> None:
        try:
            super()._start_actor_loop()
        except (RuntimeError, MemoryError) as error:
            pykka.ActorRegistry.unregister(self.actor_ref)
            self.on_stop()
            raise no_thread(error) from error

    def receive(self, message: Any) -> None:
        raise NotImplementedError

    def flush(self) -> None:
        """Called once the messages that were waiting have all been received."""

    def on_receive(self, message: Any) -> None:
        if self.replies.ended_with is not None:
            return
        try:
            if message is _FLUSH:
                self._flush_is_queued = False
            else:
                self.receive(message)
            if self._flush_is_queued:
                return
            if message is _FLUSH or self.actor_inbox.empty():
                self.flush()
            else:
                self._flush_is_queued = True
                send(self.actor_ref, _FLUSH)
        # pykka answers a BaseException by stopping every actor in the process, the host's too.
        except BaseException as error:
            logger.critical("%s failed", type(self).__name__, exc_info=error)
            self._die(f"failed with {error!r}", error)

    def on_stop(self) -> None:
        cast("Mailbox", self.actor_inbox).receive = None
        self._die("was stopped", None)

    def _die(self, how: str, cause: BaseException | None) -> None:
        error = GraphError(
            "actor_failed",
            f"graphfold's {type(self).__name__} {how}. All that was acknowledged is in the log: "
            "close this system and open it again.",
        )
        error.__cause__ = cause
        self.replies.end(error)


def send(address: Address, message: object) -> None:
    """Nobody waits on a dead actor: its death has already answered them."""
    try:  # noqa: SIM105, as this is the hottest path, and a context manager is slow.
        address.tell(message)
    except pykka.ActorDeadError:
        pass


def stop(address: Address) -> None:
    """Returns once the actor has left its current message, so that it no longer uses the log."""
    # A reply to `stop` is lost if someone else stops the actor at the same moment.
    with contextlib.suppress(pykka.ActorDeadError):
        address.stop(block=False)
    address.actor_stopped.wait()
