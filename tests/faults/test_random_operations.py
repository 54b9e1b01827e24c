"""Every operation that writes or deletes, in random order and at random sizes, on real LMDB.

After each one the log is closed, opened afresh and verified. A feature that writes adds a function
to `OPERATIONS`. GRAPHFOLD_SEQUENCES sets the number of sequences.
"""

import itertools
import os
import random
import shutil
import time
from contextlib import contextmanager
from unittest import mock

import pytest
from support import PATIENCE, wait_for
from support.audit import cli, table
from support.data_files import faults_in
from support.erasure import EVER
from support.hosting import drive, until_cancelled

from graphfold.actors import (
    Client,
    ControlStore,
    Finish,
    Graph,
    RunEvent,
    Skip,
    Stop,
    System,
    Work,
    connect,
)
from graphfold.eventlog import EventLog
from graphfold.projections import read_output, verify

SEQUENCES = int(os.environ.get("GRAPHFOLD_SEQUENCES", "5"))
DAY = 86_400


def stepping(run):
    def paid():
        run.spend(usd=1)
        return run.instruction

    for number in range(run.args):
        run.step(f"step-{number}", paid)
    return run.instruction


def emitting(run):
    for number in range(run.args):
        run.emit(run.instruction, key=str(number))
        run.note(run.instruction)


def calling(run):
    run.call("children", [Work(str(n), "echo", run.instruction) for n in range(run.args)])
    return run.instruction


def asking(run):
    run.sleep("pause", 0.001)
    return run.wait("question", ask=run.instruction)


def skipping(run):
    raise Skip("not needed")


def failing(run):
    raise ValueError(run.instruction)


def held_once(run):
    return until_cancelled(run) if run.attempt == 1 else run.instruction


AGENTS = {"echo": lambda run: run.instruction} | {
    agent.__name__: agent
    for agent in (stepping, emitting, calling, asking, skipping, failing, held_once)
}


class History:
    """A log, and what it must hold. Work that an operation is about has the id `w`."""

    def __init__(self, folder, seed):
        self.path = folder / "log"
        self.chance = random.Random(seed)
        self.outputs = {}
        self.pruned = set()
        self.archives = []
        self.position = 0
        self._folder = folder
        self._numbers = itertools.count()

    def count(self, most):
        """Small numbers are as likely as large ones are."""
        return round(most ** self.chance.random())

    def text(self, most=20_000):
        return self.chance.randbytes(self.count(most // 2)).hex()

    def new_name(self):
        return f"name-{next(self._numbers)}"

    def new_file(self):
        return self._folder / self.new_name()

    @contextmanager
    def host(self, **options):
        with System(self.path, AGENTS, **options) as system:
            yield system
            self.position = system.log.position

    @contextmanager
    def graph(self, *work, **options):
        """A new graph, once that work has gone as far as it can."""
        with self.host(**options) as system:
            graph = system.graph(self.new_name())
            drive(graph, *work)
            yield graph

    def expect(self, graph, output):
        drive(graph)
        assert graph.output("w") == output
        self.outputs[graph.id] = output

    def some_ended(self):
        """The ids of graphs whose `w` has an output."""
        if not self.outputs:
            run_graphs(self)
        ended = sorted(self.outputs)
        return self.chance.sample(ended, self.count(len(ended)))

    def note_pruned(self, graph_ids):
        self.pruned.update(graph_ids)
        self.outputs = {name: each for name, each in self.outputs.items() if name not in graph_ids}

    def replace_with(self, copy):
        shutil.rmtree(self.path)
        copy.rename(self.path)

    def check(self):
        assert faults_in(self.path) == []
        with EventLog.open(self.path, readonly=True) as log:
            found = verify(log, archives=self.archives)
            assert found.position >= self.position
            assert (found.pruned_graphs, found.leftover_graphs) == (len(self.pruned), 0)
            for graph_id, output in self.outputs.items():
                assert read_output(log, graph_id, "w") == output
        self.position = found.position


def run_graphs(history):
    steps, most = history.count(8) - 1, history.count(20_000) + 1
    with history.host() as system:
        for _ in range(history.chance.randint(1, 60)):
            graph, text = system.graph(history.new_name()), history.text(most)
            graph.schedule_update([Work("w", "stepping", text, args=steps)])
            history.expect(graph, text)


def fan_out(history):
    source = Work("source", "emitting", history.text(), args=history.count(40))
    with history.graph(source, Work("items", "echo", history.text(), each="source")) as graph:
        assert len(graph.output("items")) == source.args


def call_children(history):
    work = Work("w", "calling", history.text(), args=history.count(40))
    with history.graph(work) as graph:
        history.expect(graph, work.instruction)


def skip(history):
    with history.graph(Work("w", "skipping", history.text())) as graph:
        assert graph.work("w").state == "skipped"


def replace_stop_and_finish(history):
    gates = [Work(name, "echo", history.text(), approval=True) for name in ("old", "unwanted")]
    with history.graph(*gates) as graph:
        work = Work("w", "echo", history.text(), replaces="old")
        graph.schedule_update([work], [Stop("unwanted")])
        drive(graph)
        graph.schedule_update(finish=Finish(["w"]))
        assert graph.is_closed


def supervise(history):
    work = Work("w", "echo", history.text())
    first = Work("first", "echo", history.text())
    with history.graph(first, supervisor=lambda turn: turn.schedule_update([work])) as graph:
        history.expect(graph, work.instruction)


def send(history):
    with history.graph(Work("w", "asking", history.text())) as graph:
        graph.send("w", "question", answer := history.text())
        assert drive(graph).status == "reconciled"
        assert graph.output("w") == answer


def approve(history):
    with history.graph(work := Work("w", "echo", history.text(), approval=True)) as graph:
        graph.approve("w")
        drive(graph)
        assert graph.output("w") == work.instruction


def reject(history):
    with history.graph(Work("w", "echo", history.text(), approval=True)) as graph:
        graph.reject("w", reason=history.text(4000))
        assert graph.work("w").state == "stopped"


def retry(history):
    with history.graph(Work("w", "failing", history.text())) as graph:
        graph.retry("w")
        assert drive(graph).status == "failed"


def set_budget(history):
    with history.graph() as graph:
        graph.set_budget(usd=1)
        work = Work("w", "stepping", history.text(), args=1 + history.count(20))
        assert drive(graph, work).status == "waiting"
        graph.set_budget(usd=None)
        history.expect(graph, work.instruction)


def interrupt(graph, text):
    graph.schedule_update([Work("w", "held_once", text, replay="confirm")])
    wait_for(graph, "noted")
    graph.stop()
    graph.reconcile_and_wait(PATIENCE)
    graph.wake()
    assert drive(graph).deferred["w"].reason == "replay_confirm_required"


def confirm_replay(history):
    with history.graph() as graph:
        interrupt(graph, text := history.text())
        graph.confirm_replay("w")
        drive(graph)
        assert graph.output("w") == text


def resolve(history):
    with history.graph() as graph:
        interrupt(graph, history.text())
        graph.resolve("w", output := history.text())
        assert graph.output("w") == output


def pause(history):
    with history.graph() as graph:
        graph.stop()
        assert drive(graph, Work("w", "echo", history.text())).status == "cancelled"


def redo(history):
    graph_ids = history.some_ended()[:10]
    with history.host() as system:
        for graph in map(system.graph, graph_ids):
            graph.redo("w", instruction=(text := history.text()))
            history.expect(graph, text)


def forget(history):
    graph_ids = history.some_ended()
    with history.host() as system:
        for graph_id in graph_ids:
            assert system.graph(graph_id).forget(history.chance.choice(["w", None])) > 0
            del history.outputs[graph_id]


def prune(history):
    """With a host or by a client alone, of all that has ended or of the older part."""
    history.some_ended()
    idle_before = EVER
    if history.chance.random() < 0.5:
        idle_before = time.time()
        history.chance.choice([run_graphs, call_children])(history)
    archive = history.chance.choice([None, history.new_file()])
    with history.host() if history.chance.random() < 0.7 else connect(history.path) as client:
        pruned = client.prune(idle_before, archive=archive)
    assert pruned
    history.note_pruned(pruned)
    history.archives += [archive] if archive else []


def write_as_a_client(history):
    """Each write leaves a receipt, and deletes those that are a day old."""
    with connect(history.path) as client:
        graph = client.graph(history.new_name())
        with mock.patch("time.time", return_value=time.time() - 2 * DAY):
            for _ in range(history.count(60)):
                graph.schedule_update([Work(history.new_name(), "echo", history.text(500))])
        assert graph.schedule_update([Work("w", "echo", history.text())]).created


def use_the_control_store(history):
    graph_id = history.new_name()
    with ControlStore.open(history.path) as store:
        revision = store.commit_schedule_update(graph_id, [Work("w", "echo")]).revision
        store.provision_operator(graph_id, "w", revision, session_id=history.new_name())
        intent_id = store.claim_intent_at_schedule_revision(graph_id, "w", revision).intent_id
        attempt = store.begin_intent_execution(graph_id, intent_id, revision).attempt
        ending = RunEvent("end", "completed", output := history.text())
        store.commit_runtime_events(graph_id, intent_id, attempt, [ending])
    history.outputs[graph_id] = output


def rebuild_the_index(history):
    with table(history.path, "meta") as rows:
        del rows[b"index_version"]
    System(history.path).close()


def compact(history):
    cli("compact", history.path)


def restore_a_backup(history):
    cli("backup", history.path, copy := history.new_file())
    history.replace_with(copy)


def import_an_export(history):
    cli("export", history.path, "-o", export := history.new_file())
    cli("import", export, copy := history.new_file())
    history.replace_with(copy)


# Each one's weight, and the writing methods of `Graph` and `Client` that it is there for.
OPERATIONS = {
    run_graphs: (6, "schedule_update reconcile_and_wait"),
    fan_out: (1, ""),
    call_children: (1, ""),
    skip: (1, ""),
    replace_stop_and_finish: (1, ""),
    supervise: (1, ""),
    send: (1, "send"),
    approve: (1, "approve"),
    reject: (1, "reject"),
    retry: (1, "retry"),
    set_budget: (1, "set_budget"),
    confirm_replay: (1, "confirm_replay wake"),
    resolve: (1, "resolve"),
    pause: (1, "stop"),
    redo: (1, "redo"),
    forget: (2, "forget"),
    prune: (8, "prune"),
    write_as_a_client: (1, ""),
    use_the_control_store: (1, ""),
    rebuild_the_index: (1, ""),
    compact: (2, ""),
    restore_a_backup: (1, ""),
    import_an_export: (1, ""),
}
READS = """close graph graph_ids is_closed list_work output questions readiness subscribe summary
usage view work"""


def test_each_method_that_writes_has_an_operation():
    methods = {name for name in dir(Graph) + dir(Client) if not name.startswith("_")}
    covered = {name for _, names in OPERATIONS.values() for name in names.split()}
    assert methods - set(READS.split()) == covered


@pytest.mark.parametrize("seed", range(SEQUENCES))
def test_the_log_opens_and_verifies_after_each_operation(tmp_path, seed):
    history = History(tmp_path, seed)
    operations = [each for each, (weight, _) in OPERATIONS.items() for _ in range(weight)]
    history.chance.shuffle(operations)
    System(history.path).close()
    for operation in operations:
        print(operation.__name__)
        operation(history)
        history.check()
