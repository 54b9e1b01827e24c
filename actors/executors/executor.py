"""What graphfold asks of whatever runs its activations."""

from typing import Protocol

import msgspec

from ..protocol.messages import Inspection
from ..run.activation import Activation


class OperatorRequest(msgspec.Struct, frozen=True):
    """`session_id` is the derived one, which most executors hand straight back."""

    graph_id: str
    work_id: str
    agent: str
    operator_id: str
    session_id: str


class Executor(Protocol):
    """Its methods are called off the actors' threads.

    It may also have `agents`, a dict of `Agent` by name, so that the system applies their limits
    and refuses work for other names; `attach(log)`, which gets the system's EventLog as it opens;
    and `close()`, which the system calls as it closes. Two flags may be set to True:

    - `reports_agent_calls`: it calls agents inside `activation.running()`, and timeouts count from
      there. Otherwise they count from `run_claimed_intent`.
    - `never_blocks`: `run_claimed_intent`, `stop_session` and `inspect` return at once, and run no
      agent's code. They are then called on the coordinator's thread, which saves a hand-off.
    """

    def provision_operator(self, request: OperatorRequest, /) -> str | None:
        """Return the operator's session id, or None to defer the work until the next wake-up.

        After a crash the same request may come again.
        """
        ...

    def run_claimed_intent(self, activation: Activation, /) -> None:
        """Start the attempt and return. Ignore an attempt that is already running.

        Its claim and begin are durable. Report its end through `activation`, from any thread.
        A person may confirm a replay while an attempt that ignored its stop still runs: wait for
        that one to end.
        """
        ...

    def stop_session(self, session_id: str, reason: str | None = None) -> None:
        """Stop what runs in the session, and report `interrupted` once it has really ended.

        This host refuses any other end, but a later one does not know of the stop.
        """
        ...

    def inspect(self, activation: Activation, /) -> Inspection:
        """Say what became of an attempt that an earlier process began.

        After "running" or "finished", report its end through `activation`. After "cannot_tell" the
        question comes again. "unknown" must mean that it is not running anywhere.
        """
        ...
