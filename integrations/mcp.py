"""The supervising tools, for all graphs of a log, as an MCP server over stdio."""

import asyncio
import os
from bisect import bisect_right
from collections.abc import Sequence
from typing import Annotated, Any

import msgspec

from ..actors import Client, connect
from ..eventlog import GraphError, identity_key
from .extras import needs_extra
from .tools import graph_tools
from .tools.arguments import Arguments, schema_of
from .tools.replies import PAGE_ENTRIES, Reply, encode, largest_page, refusal
from .tools.toolbox import ACTIONS, YIELD, describe_agents, parameters_of, run_to_end

with needs_extra("mcp"):
    from mcp import types
    from mcp.server.lowlevel import Server
    from mcp.server.stdio import stdio_server

__all__ = ["serve"]

_LIST, _UPDATE = "list_graphs", "update_agent_graph"
_GRAPH_TOOLS = [name for name in ACTIONS if name != YIELD]


class _ListGraphs(Arguments):
    finished: Annotated[
        bool | None, msgspec.Meta(description="List only finished graphs, or only open ones.")
    ] = None
    cursor: Annotated[
        str | None, msgspec.Meta(description="The next_cursor of the page before.")
    ] = None


def serve(
    path: str | os.PathLike[str], *, agents: Sequence[str] | None = None, by: str = "model"
) -> None:
    """Serves one client until it closes the input. `agents` and `by` are as for `graph_tools`."""
    with connect(path) as connection:
        asyncio.run(_serve(_Tools(connection, agents, by)))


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
    def __init__(self, connection: Client, agents: Sequence[str] | None, by: str) -> None:
        self._connection = connection
        self._agents = agents
        self._by = by

    def describe(self) -> list[types.Tool]:
        described = {
            _LIST: ("List the ids of the graphs, a page at a time.", schema_of(_ListGraphs))
        }
        for name in _GRAPH_TOOLS:
            schema = parameters_of(name, describe_agents(self._agents))
            graph_id = {"type": "string", "description": "A graph begins with its first update."}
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
            if name not in _GRAPH_TOOLS:
                names = ", ".join([_LIST, *_GRAPH_TOOLS])
                raise GraphError("unknown_tool", f"there is no tool {name!r}. Use one of: {names}.")
            if "graph_id" not in arguments:
                raise GraphError("invalid_argument", f"graph_id is missing. {_LIST} gives the ids.")
            graph = self._connection.graph(arguments.pop("graph_id"))
        except msgspec.ValidationError as error:
            return encode(refusal("invalid_argument", f"{error}. Follow the schema of {name}."))
        except GraphError as error:
            return encode(refusal(error.reason, error.message))
        tools = graph_tools(graph, agents=self._agents, by=self._by)
        return next(tool for tool in tools if tool.name == name)(arguments)

    def _list_graphs(self, call: _ListGraphs) -> Reply:
        ids = sorted(self._connection.graph_ids(closed=call.finished), key=identity_key)
        start = bisect_right(ids, identity_key(call.cursor or ""), key=identity_key)

        async def page(limit: int) -> Reply:
            shown = ids[start : start + limit]
            return {
                "graph_ids": shown,
                "graphs_left_out": len(ids) - len(shown),
                "next_cursor": shown[-1] if start + limit < len(ids) else None,
            }

        return run_to_end(largest_page(PAGE_ENTRIES, page))
