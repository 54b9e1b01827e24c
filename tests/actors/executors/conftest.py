import pytest
from cluster.board import Board
from cluster.loopback import keepers, shared_cluster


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
    left = keepers()
    for keeper in left:
        ray.kill(ray.get_actor(**keeper))
    assert left == [], "a clean close left something on the cluster"
