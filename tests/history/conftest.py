import pytest
from support.hosting import drive
from support.own_executor import ThreadExecutor

from graphfold.actors import Work


@pytest.fixture
def run_agent(open_system):
    """Drives the agent as the work "w". Calling it again is a deploy."""

    def run_(agent, own_executor=False, **options):
        agents = {"a": agent}
        system = (
            open_system(executor=ThreadExecutor(agents)) if own_executor else open_system(agents)
        )
        graph = system.graph("g")
        return graph, drive(graph, Work("w", "a", **options))

    return run_
