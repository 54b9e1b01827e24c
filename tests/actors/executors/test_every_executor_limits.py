"""The limits of steps, under every executor."""

from pathlib import Path

import pytest
from cluster.board import PATIENCE, eventually

from graphfold.actors import Limit, RayExecutor, step

ONE_EACH = Limit("model", concurrency=1, by="tenant")


def agents_for(board):
    @step(limit=ONE_EACH)
    def call(name):
        board.mark(f"{name} began")
        board.wait(f"let {name} go")
        return board.count("first began") + board.count("second began")

    def job(run):
        run.note("asks")
        return call(run.args)

    return {"job": job}


def start_two(system, board):
    first = system.start("job", "first", id="first", labels={"tenant": "acme"})
    board.wait("first began")
    second = system.start("job", "second", id="second", labels={"tenant": "acme"})
    eventually(lambda: second.graph.work("job").notes, "the second run")
    return first, second


def test_a_tenants_calls_take_turns_and_hold_up_no_other(host, board):
    system = host(agents_for(board))
    first, second = start_two(system, board)
    board.mark("let other go"), board.mark("let second go")
    assert system.start("job", "other", labels={"tenant": "beta"}).result(PATIENCE) == 1
    board.mark("let first go")
    assert (first.result(PATIENCE), second.result(PATIENCE)) == (1, 2)


HOST = """
    sys.path[:0] = sys.argv[4:]
    import ray.cloudpickle
    import test_every_executor_limits as test
    from cluster.board import Board
    from cluster.loopback import require_isolation

    require_isolation()
    ray.cloudpickle.register_pickle_by_value(test)
    board = Board(sys.argv[3])
    system = System(LOG, executor=RayExecutor(test.agents_for(board), sys.argv[2]))
    test.start_two(system, board)
    os.kill(os.getpid(), signal.SIGKILL)
"""


@pytest.mark.ray
def test_a_call_that_outlives_its_host_keeps_its_permit(cluster, start_host, open_system, board):
    folders = Path(__file__).parent, Path(__file__).parents[2]
    killed = start_host(HOST, cluster.address, board.folder, *folders)
    assert killed.process.wait(PATIENCE) == -9, killed.stderr
    system = open_system(executor=RayExecutor(agents_for(board), cluster.address))
    system.recover()
    board.mark("let other go"), board.mark("let second go")
    assert system.start("job", "other", labels={"tenant": "beta"}).result(PATIENCE) == 1
    board.mark("let first go")
    assert [system.handle(id).result(PATIENCE) for id in ("first", "second")] == [1, 2]
    system.close()
