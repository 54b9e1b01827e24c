"""An agent is killed, and its code is edited before the next host starts."""

import signal

import pytest
from cluster.forms import as_task, as_thread
from support.hosting import drive

KILLED = """
    def agent(run):
        for name in ("first", "lost", "last"):
            run.step(name, lambda: run.spend(usd=1) or f"{name} before")
        os.kill(os.getpid(), signal.SIGKILL)

    graph = System(LOG, {"a": agent}).graph("g")
    graph.schedule_update([Work("a", "a")])
    graph.reconcile_and_wait()
"""


@pytest.mark.parametrize("form", [as_thread, as_task])
def test_each_result_comes_back_under_its_own_name(start_host, open_system, form):
    async def edited(run, do):
        return [await do.step(name, str, f"{name} after") for name in ("last", "gained", "first")]

    assert start_host(KILLED).wait() == -signal.SIGKILL
    graph = open_system({"a": form(edited)}).graph("g")
    assert drive(graph).status == "reconciled"
    assert graph.output("a") == ["last before", "gained after", "first before"]
    assert list(graph.work("a").steps) == ["first", "lost", "last", "gained"]
    assert graph.usage() == {"usd": 3}
