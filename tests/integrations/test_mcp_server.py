"""`graphfold mcp`, started and driven by the official client."""

import asyncio
import json
import os
import signal
import sys
import threading

import jsonschema
import pytest
from mcp import Client, StdioServerParameters
from support import PATIENCE, wait_for
from support.hosting import drive, events_of

from graphfold.actors import Work

# `make soak` raises this to 100,000.
ITEMS = int(os.environ.get("GRAPHFOLD_MCP_ITEMS", 300))


def start_server(log_path, *options):
    arguments = ["-P", "-m", "graphfold.cli", "mcp", str(log_path), *options]
    parameters = StdioServerParameters(command=sys.executable, args=arguments)
    return Client(parameters, read_timeout_seconds=PATIENCE)


async def call(client, tool, **arguments):
    result = await client.call_tool(tool, arguments)
    assert len(result.model_dump_json().encode()) <= 32_000
    reply = json.loads(result.content[0].text)
    assert result.is_error == ("error" in reply)
    return reply


def test_two_servers_drive_graphs_in_a_live_host_to_their_finish(open_system, log_path):
    both = threading.Barrier(2, timeout=PATIENCE)

    def meet(run):
        both.wait()
        return f"{run.instruction} of {run.graph_id}"

    system = open_system({"meet": meet, "secret": print}, shared=True)

    async def supervise(name):
        async with start_server(log_path, "--by", name, "--agent", "meet") as client:
            tools = {tool.name: tool for tool in (await client.list_tools()).tools}
            names = "list_graphs view_agent_graph update_agent_graph read_work_output"
            assert list(tools) == names.split()
            work = {"work_id": "a", "agent": "secret", "instruction": "notes"}
            refused = await call(client, "update_agent_graph", graph_id=name, add_work=[work])
            assert refused["error"] == "unknown_agent"
            update = {"graph_id": name, "add_work": [{**work, "agent": "meet"}]}
            jsonschema.validate(update, tools["update_agent_graph"].input_schema)
            await call(client, "update_agent_graph", **update)
            await asyncio.to_thread(wait_for, system.graph(name), "completed")
            view = await call(client, "view_agent_graph", graph_id=name)
            assert [row["state"] for row in view["work"]] == ["completed"]
            page = await call(client, "read_work_output", graph_id=name, work_id="a")
            await call(client, "update_agent_graph", graph_id=name, finish={"result_ids": ["a"]})
            assert name in (await call(client, "list_graphs", finished=True))["graph_ids"]
            for tool, arguments, named in [
                ("yield_agent_graph", {"graph_id": name}, "no tool 'yield_agent_graph'"),
                ("view_agent_graph", {}, "graph_id is missing"),
                ("view_agent_graph", {"graph_id": 7}, "graph id"),
                ("list_graphs", {"finished": "yes"}, "finished"),
            ]:
                assert named in (await call(client, tool, **arguments))["message"]
            return page["untrusted"]

    async def main():
        return await asyncio.gather(supervise("one"), supervise("two"))

    assert asyncio.run(main()) == ["notes of one", "notes of two"]
    assert system.graph_ids(closed=True) == ["one", "two"]
    assert {e.value["by"] for e in events_of(system.graph("two"), "schedule_updated")} == {"two"}


def test_no_reply_about_a_large_log_is_over_32_kb(open_system, log_path):
    system = open_system({"echo": lambda run: run.instruction}, shared=True)
    graph = system.graph("large")
    items = [Work(f"{n}", "echo", "😀" * 200, approval=True) for n in range(ITEMS)]
    graph.schedule_update([Work("long", "echo", '"é' * 100_000)])
    graph.schedule_update(items)
    drive(graph, Work("join", "echo", after=[work.work_id for work in items]))
    others = [f"{n:03}" + "😀" * 250 for n in range(70)]
    for graph_id in others:
        system.graph(graph_id).schedule_update([Work("a", "echo")])

    async def pages(client, tool, **arguments):
        found = [await call(client, tool, **arguments)]
        while (cursor := found[-1]["next_cursor"]) is not None and len(found) < 60:
            found.append(await call(client, tool, cursor=cursor, **arguments))
        return found

    async def main():
        async with start_server(log_path) as client:
            listed = await pages(client, "list_graphs")
            assert [name for page in listed for name in page["graph_ids"]] == [*others, "large"]
            for page in await pages(client, "view_agent_graph", graph_id="large"):
                assert len(page["work"]) + page["work_left_out"] == ITEMS + 2
            page = await call(client, "read_work_output", graph_id="large", work_id="long")
            assert (page["characters"], page["untrusted"][:4]) == (200_000, '"é"é')
            page = await call(client, "read_work_output", graph_id="large", work_id="join")
            assert "error" in page

    asyncio.run(main())


@pytest.mark.parametrize("ending", ["closed input", "SIGTERM", "SIGKILL"])
def test_the_server_ends_with_its_client(start_python, log_path, ending):
    server = start_python("-P", "-m", "graphfold.cli", "mcp", log_path)
    print('{"jsonrpc": "2.0", "id": 1, "method": "ping"}', file=server.process.stdin, flush=True)
    assert json.loads(server.line())["id"] == 1
    if ending == "closed input":
        server.process.stdin.close()
    else:
        server.process.send_signal(getattr(signal, ending))
    assert server.wait() == {"closed input": 0, "SIGTERM": 143, "SIGKILL": -9}[ending]
    # The command runs in a child, and the output ends only when that has gone too.
    assert (server.process.stdout.read(), server.stderr) == ("", "")
