"""Every operation that writes or deletes, in random order and at random sizes, on real LMDB.

After each one the log is closed, opened afresh and verified. A feature that writes adds a function
to `OPERATIONS`. GRAPHFOLD_SEQUENCES sets the number of sequences.
"""

import itertools
import os
import random
import shutil
import threading
import time
from contextlib import contextmanager
from unittest import mock

import pytest
from faults import run_operations
from faults.random_agents import AGENTS, edited
from support import PATIENCE, wait_for
from support.audit import cli, table
from support.data_files import faults_in
from support.erasure import EVER, files_with
from support.hosting import drive, events_of

from graphfold.actors import (
    Client,
    ControlStore,
    Finish,
    Graph,
    RunEvent,
    Stop,
    System,
    Work,
    connect,
)
from graphfold.actors.remote.hostless import compact_log
from graphfold.eventlog import EventLog
from graphfold.projections import read_output, verify

SEQUENCES = int(os.environ.get("GRAPHFOLD_SEQUENCES", "2"))
DAY = 86_400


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
    def host(self, agents=AGENTS, **options):
        with System(self.path, agents, **options) as system:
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
            assert not found.compaction_owed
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


def stream_and_retry_a_step(history):
    work = Work("w", "streaming", history.text(), args=history.count(10))
    with history.graph(work) as graph:
        assert graph.streamed("w") == [[work.args, work.instruction]]
        assert graph.output("w") == work.instruction


def answer(history, graph):
    assert [question.name for question in graph.questions()] == ["question"]
    graph.send("w", "question", text := history.text())
    assert drive(graph).status == "reconciled"
    assert graph.output("w") == text


def time_a_step_out(history):
    with history.graph(Work("w", "timing_out", history.text())) as graph:
        answer(history, graph)


def give_up(history):
    with history.graph(Work("w", "racing", history.text())) as graph:
        assert len(events_of(graph, "gave_up")) == 2
        answer(history, graph)


def set_an_answer_aside(history):
    with history.graph(Work("w", "typed", history.text())) as graph:
        graph.send("w", "question", [history.text()])
        drive(graph)
        assert graph.questions()[0].rejected
        answer(history, graph)


def change_the_path(history):
    with history.graph(work := Work("w", "asking", history.text())) as graph:
        graph_id = graph.id
    with history.host(AGENTS | {"asking": edited}) as system:
        graph = system.graph(graph_id)
        graph.send("w", "question", history.text())
        assert drive(graph).deferred["w"].reason == "path_changed"
        graph.confirm_replay("w")
        drive(graph)
        assert graph.output("w") == work.instruction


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


def forget_a_secret(history):
    """By a host, which compacts as it closes or when asked, or by a client alone."""
    secret = history.chance.randbytes(16).hex()
    with history.graph(Work("w", "echo", secret * history.count(1000))) as graph:
        graph_id = graph.id
    how = history.chance.choice(["close", "compact", "client"])
    with connect(history.path) if how == "client" else history.host() as client:
        client.graph(graph_id).forget()
        if how == "compact":
            compact(history)
        assert how == "close" or not files_with(history.path, secret)
    assert not files_with(history.path, secret)


def redo_above_forgotten_work(history):
    above, below = Work("a", "echo", "first"), Work("w", "echo", history.text(), after=["a"])
    with history.graph(above, below) as graph:
        graph.forget("w")
        graph.redo("a", instruction=history.text())
        assert list(drive(graph).failures) == ["w"]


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


def compact_beside_a_host(history):
    with history.host(shared=history.chance.random() < 0.5) as system:
        compacting = threading.Thread(target=compact_log, args=(history.path,))
        compacting.start()
        while compacting.is_alive():
            graph, text = system.graph(history.new_name()), history.text(500)
            graph.schedule_update([Work("w", "stepping", text, args=2)])
            history.expect(graph, text)


def restore_a_backup(history):
    cli("backup", history.path, copy := history.new_file())
    history.replace_with(copy)


def import_an_export(history):
    cli("export", history.path, "-o", export := history.new_file())
    cli("import", export, copy := history.new_file())
    history.replace_with(copy)


def resume_in_a_copy(history):
    with history.graph(work := Work("w", "paying", history.text())) as graph:
        graph_id = graph.id
    history.chance.choice([restore_a_backup, import_an_export])(history)
    with history.host() as system:
        graph = system.graph(graph_id)
        graph.send("w", "question")
        drive(graph)
        graph.resolve("w", "by hand", step="a")
        assert drive(graph).deferred["w"].reason == "replay_confirm_required"
        graph.confirm_replay("w")
        drive(graph)
        assert graph.output("w") == ["by hand", work.instruction]


# Each one's weight, and the writing methods of `Graph` and `Client` that it is there for.
OPERATIONS = {
    run_graphs: (6, "schedule_update reconcile_and_wait"),
    fan_out: (1, ""),
    call_children: (1, ""),
    skip: (1, ""),
    replace_stop_and_finish: (1, ""),
    supervise: (1, ""),
    send: (1, "send"),
    stream_and_retry_a_step: (1, ""),
    time_a_step_out: (1, ""),
    give_up: (1, ""),
    set_an_answer_aside: (1, ""),
    change_the_path: (1, ""),
    approve: (1, "approve"),
    reject: (1, "reject"),
    retry: (1, "retry"),
    set_budget: (1, "set_budget"),
    confirm_replay: (1, "confirm_replay wake"),
    resolve: (1, "resolve"),
    pause: (1, "stop"),
    redo: (1, "redo"),
    forget: (2, "forget"),
    forget_a_secret: (2, ""),
    redo_above_forgotten_work: (1, ""),
    prune: (8, "prune"),
    write_as_a_client: (1, ""),
    use_the_control_store: (1, ""),
    rebuild_the_index: (1, ""),
    compact: (2, ""),
    compact_beside_a_host: (1, ""),
    restore_a_backup: (1, ""),
    resume_in_a_copy: (1, ""),
    import_an_export: (1, ""),
    **run_operations.OPERATIONS,
}
READS = """close graph graph_ids is_closed list_work output questions readiness streamed subscribe
summary usage view work find handle stats"""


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
