"""50 tenants under limits and budgets, while leaders are killed and others take over.

GRAPHFOLD_TENANT_KILLS sets how many kills there are, and the runs grow with it.
"""

import os
import signal
import time
from collections import Counter, defaultdict
from concurrent.futures import ThreadPoolExecutor

from cluster.board import eventually

from graphfold.actors import connect
from graphfold.projections import verify

KILLS = int(os.environ.get("GRAPHFOLD_TENANT_KILLS", "6"))
TENANTS = [{"tenant": f"t{number}"} for number in range(50)]
RUNS = max(4, KILLS // 5)
INTERVAL = 0.75
# Of each tenant, but for the last.
MOST = {"job": 3, "model": 1, "tool": 2, "all": 8}

HOST = f"""
import contextlib
MOST, marks = {MOST}, os.open("marks", os.O_WRONLY | os.O_APPEND | os.O_CREAT)

def limit(name, **more):
    return Limit(name, concurrency=MOST[name], by=None if name == "all" else "tenant", **more)

@contextlib.contextmanager
def inside(name, tenant, asked=0.0):
    def mark(change):
        os.write(marks, b"%d %s %s %d %f %f\\n" % (
            os.getpid(), name.encode(), tenant.encode(), change, asked, time.monotonic()))
    mark(1)
    try:
        yield
    finally:
        mark(-1)

def call(run, name, tenant, asked):
    with inside(name, tenant, asked), inside("all", ""):
        time.sleep(0.02)
        run.spend(calls=1)

@agent(limit=limit("job"))
def job(run: Run, tenant: str) -> None:
    with inside("job", tenant):
        model = limit("model", per_minute=60 / {INTERVAL})
        for name, own in ("tool", limit("tool")), ("model", model):
            run.step(name, call, run, name, tenant, time.monotonic(), limit=[own, limit("all")])

signal.signal(signal.SIGCHLD, signal.SIG_IGN)
orphaned, alive = os.pipe()
for _ in sys.stdin:
    if not os.fork():
        os.close(alive)
        System(LOG, [job], shared=True).recover()
        os.write(1, b"%d\\n" % os.getpid())
        os.read(orphaned, 1)
        os._exit(0)
"""


def test_no_limit_is_exceeded_and_a_budget_only_by_calls_in_flight(start_host, log_path, tmp_path):
    def marks():
        lines = (tmp_path / "marks").read_text().split("\n")[:-1]
        return [line.split(" ") for line in lines]

    def add_host():
        print(file=host.process.stdin, flush=True)
        hosts.add(host.line())

    def kill_leaders(kills):
        for _ in range(kills):
            seen = len(marks())
            eventually(lambda: len(marks()) > seen + 150 or is_at_rest(), "progress")  # noqa: B023
            if (leader := marks()[-1][0]) in hosts:
                hosts.remove(leader)
                os.kill(int(leader), signal.SIGKILL)
                add_host()
        eventually(is_at_rest, "the runs to rest")

    def is_at_rest():
        time.sleep(0.03)
        # After several kills in a row, a run is taken to be their cause.
        for found in client.find(waiting="replay_confirm_required").items:
            client.graph(found.graph_id).confirm_replay("job")
        stats = client.stats()
        return not (stats.counts["running"] or stats.waiting["replay_confirm_required"])

    with connect(log_path) as client, ThreadPoolExecutor(16) as pool:
        host, hosts = start_host(HOST), set()
        add_host(), add_host()
        list(pool.map(lambda labels: client.set_budget(labels, calls=RUNS), TENANTS))
        starts = pool.map(lambda it: client.start("job", it["tenant"], labels=it), TENANTS * RUNS)
        eventually(marks, "the first run"), kill_leaders(KILLS // 2)
        list(starts), eventually(is_at_rest, "the budgets to be spent")
        spent = [client.usage(labels)["calls"] for labels in TENANTS]
        assert RUNS <= min(spent) <= max(spent) < RUNS + MOST["job"]
        lifted = pool.map(lambda labels: client.set_budget(labels, calls=None), TENANTS)
        next(lifted), kill_leaders(KILLS - KILLS // 2)
        list(lifted), eventually(is_at_rest, "the runs to end")
        assert client.stats().counts == {"completed": 50 * RUNS}
        assert {client.usage(labels)["calls"] for labels in TENANTS} == {2 * RUNS}
        verify(client.log)

    inside, peaks, earliest, leaders = Counter(), Counter(), defaultdict(float), []
    for pid, name, tenant, change, asked, at in marks():
        if pid not in leaders:
            leaders.append(pid)
            inside.clear()
        assert pid == leaders[-1], "two hosts ran agents at once"
        inside[name, tenant] += int(change)
        peaks[name] = max(peaks[name], inside[name, tenant])
        if (name, change) == ("model", "1"):
            # A call may come late, but not before it was asked for and its turn had come.
            assert float(at) >= earliest[tenant] - 0.001, f"{tenant} went over its rate"
            earliest[tenant] = max(earliest[tenant], float(asked)) + INTERVAL
    print(f"{len(leaders)} leaders, {50 * RUNS} runs, peaks {dict(peaks)}, spent {set(spent)}")
    assert len(leaders) > KILLS // 2
    assert all(0 < peaks[name] <= most for name, most in MOST.items())
