"""The supervising tools, for some graphs of a log, as an MCP server over stdio."""

import asyncio
import os
from bisect import bisect_right
from collections.abc import Sequence
from fnmatch import fnmatchcase
from typing import Annotated, Any

import msgspec

from ..actors import Client, Graph, Permission, connect
from ..eventlog import GraphError, identity_key
from .extras import needs_extra
from .tools.arguments import Arguments, schema_of
from .tools.replies import PAGE_ENTRIES, Reply, encode, largest_page, refusal
from .tools.supervision import Supervision
from .tools.toolbox import (
    ACTIONS,
    YIELD,
    Agents,
    call_blocking,
    describe_agents,
    parameters_of,
    run_to_end,
)

with needs_extra("mcp"):
    from mcp import types
    from mcp.server.lowlevel import Server
    from mcp.server.stdio import stdio_server

__all__ = ["serve"]

_LIST, _UPDATE = "list_graphs", "update_agent_graph"


class _ListGraphs(Arguments):
    finished: Annotated[
        bool | None, msgspec.Meta(description="List only finished graphs, or only open ones.")
    ] = None
    cursor: Annotated[
        str | None, msgspec.Meta(description="The next_cursor of the page before.")
    ] = None


def serve(
    path: str | os.PathLike[str],
    *,
    graphs: Sequence[str],
    agents: Agents = (),
    create: bool = False,
    by: str = "model",
) -> None:
    """Serves one client until it closes the input.

    It sees the graphs whose ids match a shell pattern in `graphs`. It adds, stops and replaces only
    the work of `agents`, and begins a new graph only with `create`.
    """
    patterns = [graphs] if isinstance(graphs, str) else list(graphs)
    described = describe_agents(agents) or {}
    if not (patterns and all(patterns)):
        raise GraphError("invalid_argument", "name the graphs that the model may see, as 'job-*'.")
    if create and not described:
        raise GraphError("invalid_argument", "a model with no agent only reads. Name an agent too.")
    with connect(path) as connection:
        asyncio.run(_serve(_Tools(connection, patterns, described, create, by)))


async def _serve(tools: "_Tools") -> None:
    async def list_tools(context: object, parameters: object) -> types.ListToolsResult:
        return types.ListToolsResult(tools=tools.describe())

    async def call_tool(context: object, call: types.CallToolRequestParams) -> types.CallToolResult:
        text = await asyncio.to_thread(tools.call, call.name, call.arguments or {})
        content: list[types.ContentBlock] = [types.TextContent(text=text)]
        return types.CallToolResult(content=content, is_error=text.startswith('{"error":'))

    server = Server[Any](
        "graphfold",
        instructions="Each graph is a job made of work for agents. A host process runs the work "
        "that you add. View a graph to see how far it has come.",
        on_list_tools=list_tools,
        on_call_tool=call_tool,
    )
    async with stdio_server() as (reading, writing):
        await server.run(reading, writing, server.create_initialization_options())


class _Tools:
    def __init__(
        self, connection: Client, patterns: list[str], agents: dict[str, str], create: bool, by: str
    ) -> None:
        self._connection = connection
        self._patterns = patterns
        self._agents = agents
        self._may_create = create
        self._by = by
        self._names = [name for name in ACTIONS if name != YIELD and (agents or name != _UPDATE)]

    def describe(self) -> list[types.Tool]:
        described = {
            _LIST: ("List the ids of the graphs, a page at a time.", schema_of(_ListGraphs))
        }
        which = f"An id that {_LIST} gives."
        if self._may_create:
            which += f" An update begins a new graph, if its id matches {self._shown_patterns()}."
        for name in self._names:
            schema = parameters_of(name, self._agents)
            graph_id = {"type": "string", "description": which}
            schema["properties"] = {"graph_id": graph_id, **schema["properties"]}
            schema["required"] = ["graph_id", *schema["required"]]
            described[name] = ACTIONS[name][2], schema
        return [
            types.Tool(
                name=name,
                description=description,
                input_schema=schema,
                annotations=types.ToolAnnotations(read_only_hint=name != _UPDATE),
            )
            for name, (description, schema) in described.items()
        ]

    def call(self, name: str, arguments: dict[str, Any]) -> str:
        try:
            if name == _LIST:
                return encode(self._list_graphs(msgspec.convert(arguments, _ListGraphs)))
            if name not in self._names:
                names = ", ".join([_LIST, *self._names])
                raise GraphError("unknown_tool", f"there is no tool {name!r}. Use one of: {names}.")
            if "graph_id" not in arguments:
                raise GraphError("invalid_argument", f"graph_id is missing. {_LIST} gives the ids.")
            graph = self._graph(arguments.pop("graph_id"))
        except (msgspec.ValidationError, UnicodeError) as error:
            return encode(refusal("invalid_argument", f"{error}. Follow the schema of {name}."))
        except GraphError as error:
            return encode(refusal(error.reason, error.message))
        supervision = Supervision(graph, Permission(self._agents), None, self._by)
        return call_blocking(supervision, name, arguments)

    def _graph(self, graph_id: str) -> Graph:
        """The refusal is the same for a hidden graph and for none."""
        graph, log = self._connection.graph(graph_id), self._connection.log
        if self._may_see(graph.id) and (self._may_create or log.last_frame_position(graph.id)):
            return graph
        remedy = f"{_LIST} gives the ids."
        if self._may_create:
            remedy += f" A new id must match {self._shown_patterns()}."
        raise GraphError("graph_not_found", f"you have no graph {graph.id!r}. {remedy}")

    def _may_see(self, graph_id: str) -> bool:
        return any(fnmatchcase(graph_id, pattern) for pattern in self._patterns)

    def _shown_patterns(self) -> str:
        return " or ".join(map(repr, self._patterns))

    def _list_graphs(self, call: _ListGraphs) -> Reply:
        found = self._connection.graph_ids(closed=call.finished)
        ids = sorted(filter(self._may_see, found), key=identity_key)
        start = bisect_right(ids, identity_key(call.cursor or ""), key=identity_key)

        async def page(limit: int) -> Reply:
            shown = ids[start : start + limit]
            return {
                "graph_ids": shown,
                "graphs_left_out": len(ids) - len(shown),
                "next_cursor": shown[-1] if start + limit < len(ids) else None,
            }

        return run_to_end(largest_page(PAGE_ENTRIES, page))
