import pytest
from support.hosting import drive

from graphfold.actors import Work


@pytest.fixture
def start(open_system):
    """Drives one item of an agent function until it ends or waits."""

    def start_(function, **options):
        graph = open_system({"agent": function}).graph("g")
        drive(graph, Work("w", "agent", **options))
        return graph

    return start_
