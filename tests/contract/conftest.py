import pytest
from contract_support import ManualExecutor

from graphfold.actors import ControlStore


@pytest.fixture
def open_store(log_path):
    """Opens a ControlStore on `log_path`. Calling it again closes the earlier one first."""
    opened = []

    def open_(**options):
        if opened:
            opened[-1].close()
        opened.append(ControlStore.open(log_path, **options))
        return opened[-1]

    yield open_
    if opened:
        opened[-1].close()


@pytest.fixture
def store(open_store):
    return open_store()


@pytest.fixture
def executor():
    return ManualExecutor()
