import pytest
from cluster.board import Board
from cluster.loopback import owners, shared_cluster
from support import PATIENCE
from support.own_executor import ThreadExecutor

from graphfold.actors import RayExecutor


@pytest.fixture(params=["local", "own", pytest.param("ray", marks=pytest.mark.ray)])
def kind(request):
    yield request.param
    if request.param == "ray":
        assert owners() == [], "a clean close left something on the cluster"


@pytest.fixture
def executor_for(kind):
    if kind == "own":
        return ThreadExecutor
    return lambda agents: RayExecutor(agents, shared_cluster().address, kill_after=PATIENCE)


@pytest.fixture
def host(kind, executor_for, open_system):
    """Opens a system with those agents. Calling it again is a restart."""

    def host_(agents):
        options = {"agents": agents} if kind == "local" else {"executor": executor_for(agents)}
        return open_system(**options, stop_grace=PATIENCE)

    return host_


@pytest.fixture
def start(host):
    """Opens a system, adds the work and returns its graph."""

    def start_(agents, *work):
        graph = host(agents).graph("g")
        graph.schedule_update(add_work=work)
        return graph

    return start_


@pytest.fixture
def board(tmp_path):
    return Board(tmp_path / "board")


@pytest.fixture
def cluster():
    """Ask for it before `open_system`, so that it sees what the last close leaves behind."""
    cluster = shared_cluster()
    import ray

    ray.init(cluster.address, ignore_reinit_error=True)
    yield cluster
    left = owners()
    for owner in left:
        ray.kill(ray.get_actor(**owner))
    assert left == [], "a clean close left something on the cluster"
