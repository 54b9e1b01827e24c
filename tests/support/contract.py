"""What the contract's tests share. Helpers that take a store work on graph "g" by default."""

import json
import queue
import threading
from contextlib import contextmanager

from support import PATIENCE

from graphfold.actors import RunEvent, Work
from graphfold.eventlog import stable_hash

OPEN_INPUTS = '<agent_graph_input_handoffs encoding="json">'
CLOSE_INPUTS = "</agent_graph_input_handoffs>"


def job(work_id, **fields):
    return Work(work_id, **{"agent": "echo", **fields})


def echo(run):
    return {"work": run.work_id, "inputs": dict(run.inputs)}


def fail(run):
    raise ValueError(f"{run.work_id} broke")


def hold(run):
    """Runs until it is told to stop."""
    run.emit("started")
    run.cancelled.wait(PATIENCE)


AGENTS = {"echo": echo, "fail": fail, "hold": hold}


def recipe_id(name, **hashed):
    return f"graph_{name}_" + stable_hash(hashed).removeprefix("sha256:")[:32]


def claim(store, work_id, graph_id="g", session_id=None, **options):
    revision = store.revision(graph_id)
    store.provision_operator(graph_id, work_id, revision, session_id=session_id)
    return store.claim_intent_at_schedule_revision(graph_id, work_id, revision, **options)


def begin(store, work_id, graph_id="g"):
    intent_id = claim(store, work_id, graph_id).intent_id
    store.begin_intent_execution(graph_id, intent_id, store.revision(graph_id))
    return intent_id


def complete(store, work_id, value="done", kind="completed", graph_id="g"):
    """Take the work through all its steps, and return its terminal record's id."""
    intent_id = begin(store, work_id, graph_id)
    (row,) = store.commit_runtime_events(graph_id, intent_id, 1, [RunEvent("end", kind, value)])
    return row.record_id


@contextmanager
def writes_nothing(log):
    before = log.position, log.head
    yield
    assert (log.position, log.head) == before


def events_of(graph):
    last, events = graph.view().position, []
    with graph.subscribe() as subscription:
        while last and (not events or events[-1].position < last):
            events.append(subscription.get(PATIENCE))
    return events


def kinds_of(graph, work_id):
    return [event.kind for event in events_of(graph) if event.work_id == work_id]


def states_of(graph):
    return {row.work_id: row.state for row in graph.view().readiness.work}


def reasons_of(result):
    return {work_id: deferred.reason for work_id, deferred in result.deferred.items()}


def drive(graph):
    return graph.reconcile_and_wait(PATIENCE)


def inputs_in(prompt):
    return json.loads(prompt.split(OPEN_INPUTS)[1].removesuffix(CLOSE_INPUTS))


def wait(event: threading.Event):
    assert event.wait(PATIENCE)


class ManualExecutor:
    """Hands each activation to the test, which ends it. A stop ends it at once."""

    def __init__(self):
        self.unavailable = set()
        self.provisioned = []
        self.stopped = []
        self._started = queue.Queue()
        self._running = {}

    def take(self, count=1):
        """The next activations that start, by work id."""
        started = [self._started.get(timeout=PATIENCE) for _ in range(count)]
        return {activation.work_id: activation for activation in started}

    def has_more(self):
        return not self._started.empty()

    def provision_operator(self, request):
        self.provisioned.append(request.work_id)
        return None if request.work_id in self.unavailable else request.session_id

    def run_claimed_intent(self, activation):
        self._running[activation.session_id] = activation
        self._started.put(activation)

    def stop_session(self, session_id, reason=None):
        self.stopped.append(session_id)
        self._running[session_id].interrupted()

    def inspect(self, activation):
        return "unknown"
