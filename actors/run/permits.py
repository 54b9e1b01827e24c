"""A run's side of a step's limits."""

import itertools
from collections.abc import Generator
from typing import Any, cast

import msgspec

from ..protocol.limits import Limit
from ..protocol.run_messages import AskPermit, ReturnPermit
from ..runtime.replies import Reply
from .channel import Channel, CoordinatorChannel, reply_to
from .history import RunTurn

_numbers = itertools.count()


class StepPermit(msgspec.Struct):
    """For one try."""

    channel: Channel
    turn: RunTurn
    limits: tuple[Limit, ...]
    number: int | None = None

    def take(self, may_cancel: bool) -> Generator[Reply, Any, bool]:
        """Wait until the step may be called. False if a cancellation came first."""
        if self.number is None:
            self.number, channel, turn = next(_numbers), self.channel, self.turn
            is_remote = not isinstance(channel, CoordinatorChannel)
            asked = self.number, turn.name, turn.within, self.limits, is_remote
            reply = reply_to(channel, AskPermit(*asked, may_cancel))
            if (reply.result() if reply.done() else (yield reply)) is False:
                self.number = None
            elif is_remote:
                channel.ask(AskPermit(*asked, is_held=True), lambda _: None)
        return self.number is not None

    def give_back(self) -> None:
        """Or ask for it no longer."""
        self.channel.send(ReturnPermit(cast("int", self.number)))
