"""The tools as a model meets them: names, descriptions, schemas and calls."""

from collections.abc import Awaitable, Callable, Coroutine, Iterable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Generic, TypeVar, cast, overload

import msgspec

from ...actors import AsyncGraph, AsyncTurn, Graph, Permission, Turn, Work
from ...eventlog import GraphError
from .arguments import Arguments, ReadOutput, UpdateGraph, View, Yield, schema_of
from .replies import Reply, encode, refusal
from .supervision import Supervision, Target

T = TypeVar("T", covariant=True)
Agents = Mapping[str, str] | Iterable[str]
Prepare = Callable[[Work], Work]

YIELD = "yield_agent_graph"
ACTIONS: dict[str, tuple[type[Arguments], Callable[[Supervision, Any], Awaitable[Reply]], str]] = {
    "view_agent_graph": (
        View,
        Supervision.view,
        "Show the graph: how much work is in each state, and a page of up to 64 items with why "
        "each waits or failed. Outputs are not shown: get them with read_work_output.",
    ),
    "update_agent_graph": (
        UpdateGraph,
        Supervision.update,
        "Add work, stop work, or finish the graph. All of a call takes effect, or none of it. "
        "Work runs side by side unless `after` orders it. To redo failed work, add work with a "
        "new id that `replaces` it. You can stop and replace only the work of agents that you may "
        "use. Only people can approve work or answer its questions.",
    ),
    YIELD: (
        Yield,
        Supervision.yield_,
        "End your turn while work goes on. You are called again when it has ended or some of it "
        "fails. Use this rather than viewing the graph again and again.",
    ),
    "read_work_output": (
        ReadOutput,
        Supervision.read,
        "Read the output of completed work, a page at a time.",
    ),
}


@dataclass(frozen=True)
class Tool(Generic[T]):
    """Call it with a model's arguments, as a dict or as JSON text. It returns JSON text."""

    name: str
    description: str
    parameters: dict[str, Any]
    _function: Callable[[object], T] = field(repr=False)

    def __call__(self, arguments: Mapping[str, Any] | str | None = None) -> T:
        return self._function(arguments)


@overload
def graph_tools(
    graph_or_turn: Graph | Turn,
    *,
    agents: Agents | None = None,
    prepare: Prepare | None = None,
    by: str = "model",
) -> list[Tool[str]]: ...


@overload
def graph_tools(
    graph_or_turn: AsyncGraph | AsyncTurn,
    *,
    agents: Agents | None = None,
    prepare: Prepare | None = None,
    by: str = "model",
) -> list[Tool[Awaitable[str]]]: ...


def graph_tools(
    graph_or_turn: Target,
    *,
    agents: Agents | None = None,
    prepare: Prepare | None = None,
    by: str = "model",
) -> list[Tool[Any]]:
    """The four tools for a supervising model. With an async graph or turn, await their calls.

    `agents` are those whose work the model may add, stop and replace: names, or names with
    descriptions. `prepare` may change each item that it adds, or refuse one with a GraphError.
    `by` goes into the log.
    """
    described = describe_agents(agents)
    permission = None if described is None else Permission(described, shares_graph=True)
    supervision = Supervision(graph_or_turn, permission, prepare, by)
    call = _call if isinstance(graph_or_turn, AsyncGraph | AsyncTurn) else call_blocking
    return [
        Tool(name, description, parameters_of(name, described), partial(call, supervision, name))
        for name, (_, _, description) in ACTIONS.items()
    ]


def describe_agents(agents: Agents | None) -> dict[str, str] | None:
    if agents is None:
        return None
    if isinstance(agents, Mapping):
        # A system's own dict of agents will do: functions describe nothing.
        pairs = cast("Mapping[str, object]", agents).items()
        return {name: text if isinstance(text, str) else "" for name, text in pairs}
    return dict.fromkeys([agents] if isinstance(agents, str) else agents, "")


def parameters_of(name: str, agents: dict[str, str] | None) -> dict[str, Any]:
    arguments = ACTIONS[name][0]
    schema = schema_of(arguments)
    if agents and arguments is UpdateGraph:
        agent = schema["properties"]["add_work"]["items"]["properties"]["agent"]
        agent["enum"] = list(agents)
        agent["description"] += "".join(f"\n{n}: {text}" for n, text in agents.items() if text)
    return schema


async def _call(supervision: Supervision, name: str, arguments: object) -> str:
    kind, action, _ = ACTIONS[name]
    try:
        if isinstance(arguments, str):
            call = msgspec.json.decode(arguments.strip() or "{}", type=kind)
        else:
            call = msgspec.convert({} if arguments is None else arguments, kind)
    except (ValueError, RecursionError) as error:
        return encode(refusal("invalid_argument", f"{error}. Follow the schema of {name}."))
    try:
        return encode(await action(supervision, call))
    except GraphError as error:
        return encode(refusal(error.reason, error.message))


def call_blocking(supervision: Supervision, name: str, arguments: object) -> str:
    return run_to_end(_call(supervision, name, arguments))


def run_to_end(coroutine: Coroutine[Any, Any, T]) -> T:
    """Runs a coroutine that awaits nothing but others like it, so it needs no event loop."""
    try:
        coroutine.send(None)
    except StopIteration as stop:
        return stop.value
    raise RuntimeError("a call on a blocking graph was suspended")
