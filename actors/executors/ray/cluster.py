"""One system's use of a Ray cluster: this host's owner, and those that earlier hosts left."""

import contextlib
import io
import os
import pickle
import signal
import threading
import time
from collections.abc import Generator, Mapping
from concurrent.futures import Future
from functools import partial
from typing import Any, cast

from ray.exceptions import ActorDiedError, RayError

from ....eventlog.errors import GraphError
from ....eventlog.storage.reader import EventLog
from ....projections.state.load import load_graph
from ...protocol.messages import Inspection
from ...run.activation import Activation
from ...run.agents import AgentFunction
from ...run.durable import attempt_of
from ...runtime.logs import logger
from ...runtime.workers import Workers, run_on_a_thread
from . import messages as m
from .connection import OwnerConnection, require_connection
from .owner import AttemptOwner, task_for
from .worker import api

# Its number changes with the messages, which the owners of another release cannot read.
_OWNER_PREFIX = "owner3-"
_ANSWER_SECONDS = 2.0
_START_SECONDS = 60.0
_CLOSE_SECONDS = 15.0
# Every running attempt keeps up to two calls open at its owner.
_OWNER_CALLS = 100_000
# The head's loss is the cluster's anyway, so there an owner adds no machine that may fail.
_ON_THE_HEAD = {"node:__internal_head__": 0.0001}


def connect(address: str) -> None:
    """Ray has one connection a process, so an existing one is used, and ours is never shut."""
    if api.is_initialized():
        return
    on_sigterm = signal.getsignal(signal.SIGTERM)
    try:
        api.init(address=address)
    except (OSError, ValueError, RuntimeError, RayError) as error:
        raise GraphError(
            "ray_unreachable",
            f"cannot join the Ray cluster at {address!r} ({error}). "
            "Check the address, and that `ray start` has been run on this machine.",
        ) from error
    finally:
        # Ray replaces the handler, by which a host such as a web server shuts down in order.
        if on_sigterm is not None and signal.getsignal(signal.SIGTERM) is not on_sigterm:
            signal.signal(signal.SIGTERM, on_sigterm)


class _AgentPickler(api.cloudpickle.CloudPickler):
    def reducer_override(self, value: object) -> Any:
        # msgspec leaves this on a class that it has read, and makes it again when it is gone.
        if isinstance(value, type) and "__msgspec_cache__" in vars(value):
            delattr(value, "__msgspec_cache__")
        return super().reducer_override(value)  # pyright: ignore


def remote_agent(name: str, function: AgentFunction, options: Mapping[str, Any]) -> m.RemoteAgent:
    try:
        cast("Any", _AgentPickler)(code := io.BytesIO()).dump(function)
    except Exception as error:
        raise GraphError(
            "invalid_argument",
            f"agent {name!r} cannot be sent to Ray ({error}). "
            "Have it make its clients, locks and files when it is called.",
        ) from error
    agent = m.RemoteAgent(name, code.getvalue(), dict(options))
    try:
        task_for(agent)
    except (TypeError, ValueError) as error:
        raise GraphError(
            "invalid_argument", f"Ray refuses the resources of agent {name!r}: {error}"
        ) from error
    return agent


class _Placement:
    def __init__(self, activation: Activation, connection: OwnerConnection | None = None) -> None:
        self.activation = activation
        self.key = _key_of(activation)
        # None until it has been sent.
        self.connection = connection
        self.is_stopped = False


class ClusterSession:
    """Lasts from a system's opening to its close."""

    def __init__(self, log: EventLog, agents: list[m.RemoteAgent], kill_after: float) -> None:
        self._log = log
        self._agents = agents
        self._kill_after = kill_after
        self._own_prefix = f"{_OWNER_PREFIX}{os.urandom(8).hex()}-"
        self._packer = Workers("ray-pack", limit=1)
        self._lock = threading.Lock()
        self._is_closed = False
        # The latest job of each operator session.
        self._jobs: dict[str, _Placement] = {}
        self._jobs_to_tidy_at = 0
        self._own_lock = threading.Lock()
        self._own: OwnerConnection | None = None
        self._earlier = self._look_for_earlier()

    def prepare(self) -> bool:
        """Whether this host's owner is up, after a wait."""
        try:
            error = self._own_connection().ready.result(_START_SECONDS)
        except (TimeoutError, RayError):
            return False
        if error is not None:
            raise error
        return True

    def start(self, activation: Activation) -> None:
        job = _Placement(activation)
        with self._lock:
            known = self._jobs.get(activation.session_id)
            if known is not None and known.key == job.key:
                return
            self._remember(job)
        self._packer.submit(partial(self._send, job))

    def stop(self, session_id: str) -> None:
        with self._lock:
            job = self._jobs.get(session_id)
            if job is not None:
                job.is_stopped = True
                if job.connection is not None:
                    job.connection.send(m.StopAttempt(job.key, self._kill_after))

    def inspect(self, activation: Activation) -> Inspection:
        key, answer = _key_of(activation), "unknown"
        try:
            connections = self._connections(_ANSWER_SECONDS)
        except (TimeoutError, RayError, ValueError):
            return "cannot_tell"
        for connection in connections:
            try:
                found: Inspection = connection.ask("find", key[:], timeout=_ANSWER_SECONDS)
            except ActorDiedError:
                continue
            except (TimeoutError, RayError):
                answer = "cannot_tell"
                continue
            if found != "unknown":
                with self._lock:
                    self._remember(_Placement(activation, connection))
                    connection.follow(activation, m.Follow(key))
                return found
        return answer

    def close(self) -> None:
        """Only what the log still waits for, and nobody told to stop, stays on the cluster."""
        with self._lock:
            self._is_closed = True
            for job in self._jobs.values():
                if job.is_stopped and job.connection is not None:
                    job.connection.send(m.Release(job.key))
        self._packer.close()
        deadline = time.monotonic() + _CLOSE_SECONDS
        connections = [] if self._own is None else [self._own]
        with _unless_unreachable():
            connections += self._earlier.result(_CLOSE_SECONDS)
        for connection in connections:
            with _unless_unreachable():
                if self._sweep(connection, deadline):
                    connection.flush(deadline - time.monotonic())
                else:
                    connection.ended.wait(deadline - time.monotonic())
            connection.leave()

    def _remember(self, job: _Placement) -> None:
        if len(self._jobs) >= self._jobs_to_tidy_at:
            self._jobs = {
                session_id: each
                for session_id, each in self._jobs.items()
                if each.connection is None or each.connection.follows(each.key)
            }
            self._jobs_to_tidy_at = 2 * len(self._jobs) + 1024
        self._jobs[job.activation.session_id] = job

    def _send(self, job: _Placement) -> None:
        activation = job.activation
        try:
            order = m.StartAttempt(job.key, activation.agent, _content_of(activation))
            connection = self._own_connection()
        except Exception as error:
            activation.fail(error)
            return
        with self._lock:
            if job.is_stopped or self._is_closed:
                activation.interrupted()
            else:
                job.connection = connection
                connection.follow(activation, order)

    def _own_connection(self) -> OwnerConnection:
        """Each host has an owner of its own, so that new runs get the new host's code."""
        with self._own_lock:
            if self._is_closed:
                raise GraphError("system_closed", "the system is closed. Open it again.")
            if self._own is None or self._own.ended.is_set():
                require_connection()
                name, namespace = self._own_prefix + os.urandom(4).hex(), namespace_of(self._log)
                owner = api.remote(AttemptOwner).options(
                    name=name,
                    namespace=namespace,
                    lifetime="detached",
                    num_cpus=0,
                    resources=_ON_THE_HEAD,
                    max_restarts=0,
                    enable_task_events=False,
                    max_concurrency=_OWNER_CALLS,
                )
                self._own = OwnerConnection(
                    owner.remote(name, namespace, self._agents), is_new=True
                )
                if self._is_closed:  # The close did not wait for a slow cluster.
                    self._own.send(m.Retire())
            return self._own

    def _connections(self, timeout: float) -> list[OwnerConnection]:
        with self._lock:
            if self._earlier.done() and self._earlier.exception() is not None:
                self._earlier = self._look_for_earlier()
            earlier = self._earlier
        return earlier.result(timeout) + ([] if self._own is None else [self._own])

    def _look_for_earlier(self) -> Future[list[OwnerConnection]]:
        """On a thread, as Ray's look-ups take a minute to give up."""
        found: Future[list[OwnerConnection]] = Future()

        def look(namespace: str) -> None:
            try:
                require_connection()
                names = [
                    each["name"]
                    for each in api.util.list_named_actors(all_namespaces=True)
                    if each["namespace"] == namespace
                    and not each["name"].startswith(self._own_prefix)
                ]
                if foreign := [name for name in names if not name.startswith(_OWNER_PREFIX)]:
                    raise ValueError(
                        f"the actors {foreign} in namespace {namespace!r} may hold runs of another "
                        "release. Finish those with that release, or kill the actors"
                    )
                owners = [api.get_actor(name, namespace) for name in names]
            except Exception as error:
                logger.warning("the Ray cluster could not be searched: %s", error)
                found.set_exception(error)
                return
            connections = [OwnerConnection(owner, is_new=False) for owner in owners]
            found.set_result(connections)
            for connection in connections:
                with _unless_unreachable():
                    self._sweep(connection, time.monotonic() + _START_SECONDS)

        if self._log.position:
            run_on_a_thread(partial(look, namespace_of(self._log)))
        else:
            found.set_result([])
        return found

    def _sweep(self, connection: OwnerConnection, deadline: float) -> bool:
        """Retire the owner, and release what the log is done with. True if it holds more.

        A host that died between a commit and its release left a result that nobody will ask for.
        """
        connection.flush(deadline - time.monotonic())
        keys = connection.ask("holdings", timeout=deadline - time.monotonic())
        held = [m.AttemptKey(*key) for key in keys]
        over = _over_in(self._log, held)
        for key in over:
            connection.send(m.Release(key))
        connection.send(m.Retire())
        return len(over) < len(held)


def namespace_of(log: EventLog) -> str:
    """The hash of its first frame names a log wherever it is moved. It must not be empty."""
    _, stored = next(log.stored_pages())[0]
    return f"graphfold-{stored[:16].hex()}"


def _key_of(activation: Activation) -> m.AttemptKey:
    return m.AttemptKey(
        activation.graph_id, activation.work_id, activation.run_id, activation.attempt
    )


def _content_of(activation: Activation) -> bytes:
    """All that a run may read travels whole, so that it can go on without its host."""
    attempt = attempt_of(activation)
    return pickle.dumps((attempt.identity, attempt.source.copy()))


def _over_in(log: EventLog, keys: list[m.AttemptKey]) -> list[m.AttemptKey]:
    """The attempts whose end is in the log. One that it has never heard of is not among them."""
    over: list[m.AttemptKey] = []
    for graph_id in {key.graph_id for key in keys}:
        state = load_graph(log, graph_id)
        for key in keys:
            node = state.nodes.get(key.work_id) if key.graph_id == graph_id else None
            if node is None:
                continue
            claim = node.claim
            if claim is not None and claim.event.run_id == key.run_id:
                if claim.attempt > key.attempt or (claim.attempt == key.attempt and not claim.open):
                    over.append(key)
            elif any(
                past.event.run_id == key.run_id for past in state.past_claims.get(key.work_id, ())
            ):
                over.append(key)
    return over


@contextlib.contextmanager
def _unless_unreachable() -> Generator[None]:
    try:
        yield
    except ActorDiedError:
        pass
    except (TimeoutError, RayError, GraphError, ValueError) as error:
        logger.warning("the Ray cluster was not tidied, which the next host will do: %r", error)
