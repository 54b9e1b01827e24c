"""Running agents on a Ray cluster. Ray itself is imported only when an executor is made."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, cast

from ....eventlog.errors import GraphError
from ....eventlog.limits import Duration, check_choice, check_id, check_seconds, invalid
from ....eventlog.storage.reader import EventLog
from ...protocol.messages import Inspection
from ...run.activation import Activation
from ...run.agents import Agent, Agents, check_agents
from ..executor import OperatorRequest

if TYPE_CHECKING:
    from .cluster import ClusterSession

# The options of a Ray task that say where and in what it runs. Those about retries are ours.
_OPTIONS = (
    "num_cpus",
    "num_gpus",
    "memory",
    "resources",
    "accelerator_type",
    "label_selector",
    "runtime_env",
    "max_calls",
)


class RayExecutor:
    """Runs each attempt as a Ray task that outlives the host, and finds it again after a restart.

    `resources` maps an agent's name to Ray options, such as {"num_gpus": 1}. A run that ignores a
    stop has its worker killed after `kill_after` seconds: keep that below the system's
    `stop_grace`. If the process has already called `ray.init`, `address` is not used.
    """

    reports_agent_calls = True

    def __init__(
        self,
        agents: Agents,
        address: str = "auto",
        *,
        resources: Mapping[str, Mapping[str, Any]] | None = None,
        kill_after: Duration = 1.0,
    ) -> None:
        self.agents = check_agents(agents)
        self._kill_after = check_seconds(kill_after, "kill_after")
        options = _check_resources({} if resources is None else resources, self.agents)
        address = check_id(address, "the Ray address")
        try:
            from . import cluster
        except ModuleNotFoundError as error:
            raise GraphError(
                "ray_not_installed",
                f"RayExecutor needs Ray ({error}). Install graphfold with its `ray` extra.",
            ) from error
        self._remote_agents = [
            cluster.remote_agent(name, agent.function, options.get(name, {}))
            for name, agent in self.agents.items()
        ]
        cluster.connect(address)
        self._new_session = cluster.ClusterSession
        self._session: ClusterSession | None = None

    def attach(self, log: EventLog) -> None:
        if self._session is not None:
            raise invalid("executor", self, "a RayExecutor that no open system is using")
        self._session = self._new_session(log, self._remote_agents, self._kill_after)

    def provision_operator(self, request: OperatorRequest) -> str | None:
        is_available = request.agent in self.agents and self._attached.prepare()
        return request.session_id if is_available else None

    def run_claimed_intent(self, activation: Activation) -> None:
        self._attached.start(activation)

    def stop_session(self, session_id: str, reason: str | None = None) -> None:
        self._attached.stop(session_id)

    def inspect(self, activation: Activation) -> Inspection:
        return self._attached.inspect(activation)

    def close(self) -> None:
        session, self._session = self._session, None
        if session is not None:
            session.close()

    @property
    def _attached(self) -> "ClusterSession":
        if self._session is None:
            raise GraphError(
                "system_closed", "no open system has this executor. Pass it to System(executor=)."
            )
        return self._session


def _check_resources(resources: object, agents: Mapping[str, Agent]) -> dict[str, dict[str, Any]]:
    if not isinstance(resources, Mapping):
        raise invalid("resources", resources, "a dict of Ray options by agent name")
    checked: dict[str, dict[str, Any]] = {}
    for name, options in cast("Mapping[object, object]", resources).items():
        name = check_choice(name, "an agent's name in resources", tuple(agents))
        if not isinstance(options, Mapping):
            raise invalid(f"resources[{name!r}]", options, 'a dict such as {"num_cpus": 2}')
        checked[name] = {
            check_choice(option, f"an option in resources[{name!r}]", _OPTIONS): value
            for option, value in cast("Mapping[object, object]", options).items()
        }
    return checked
