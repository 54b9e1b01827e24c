import pytest

from graphfold.actors import System


@pytest.fixture
def log_path(tmp_path):
    return tmp_path / "log"


@pytest.fixture
def open_system(log_path):
    """Opens a System on `log_path`. Calling it again is a restart: the earlier one is closed."""
    opened = []

    def open_(agents=None, **options):
        if opened:
            opened[-1].close(grace=0)
        opened.append(System(log_path, agents=agents, **options))
        return opened[-1]

    yield open_
    if opened:
        opened[-1].close(grace=0)
