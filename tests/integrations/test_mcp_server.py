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
from support.audit import run_cli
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
        options = ["--graph", name, "--create", "--by", name, "--agent", "meet"]
        async with start_server(log_path, *options) as client:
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


def test_a_model_sees_only_the_graphs_that_are_named_and_by_default_only_reads(
    open_system, log_path
):
    system = open_system({"echo": lambda run: run.graph_id}, shared=True)
    for graph_id in ("job-1", "notes", "JOB-2", "old-job-3", "hr"):
        drive(system.graph(graph_id), Work("a", "echo"))
    position = system.log.position

    async def main():
        async with start_server(log_path, "--graph", "job-*", "--graph", "notes") as client:
            tools = (await client.list_tools()).tools
            assert [tool.annotations.read_only_hint for tool in tools] == [True] * 3
            listed = await call(client, "list_graphs")
            assert (listed["graph_ids"], listed["graphs_left_out"]) == (["job-1", "notes"], 0)
            page = await call(client, "read_work_output", graph_id="notes", work_id="a")
            assert page["untrusted"] == "notes"
            hidden = await call(client, "read_work_output", graph_id="hr", work_id="a")
            absent = await call(client, "view_agent_graph", graph_id="xx")
            assert hidden == {**absent, "message": absent["message"].replace("xx", "hr")}
            assert hidden["error"] == "graph_not_found"
            closing = await call(client, "update_agent_graph", graph_id="job-1", finish={})
            assert closing["error"] == "unknown_tool"

    asyncio.run(main())
    assert system.log.position == position


@pytest.mark.parametrize("create", [[], ["--create"]], ids=["by default", "with create"])
def test_a_model_begins_and_finishes_only_what_it_may(open_system, log_path, create):
    system = open_system({"write": lambda run: "text", "check": lambda run: True}, shared=True)
    system.graph("job-empty").set_budget(usd=1)
    drive(system.graph("job-checked"), Work("check", "check"))
    add = {"add_work": [{"work_id": "a", "agent": "write"}]}
    replace = {"add_work": [{"work_id": "b", "agent": "write", "replaces": "check"}]}
    if_new = None if create else "graph_not_found"

    async def main():
        async with start_server(log_path, "-g", "job-*", "--agent", "write", *create) as client:
            for graph_id, update, error in [
                ("job-new", add, if_new),
                ("job-closed", {"finish": {}}, if_new),
                ("other", add, "graph_not_found"),
                ("job-checked", add, None),
                ("job-checked", replace, "not_permitted"),
                ("job-checked", {"finish": {}}, "not_permitted"),
                ("job-empty", add, None),
                ("job-empty", {"finish": {}}, None),
            ]:
                reply = await call(client, "update_agent_graph", graph_id=graph_id, **update)
                assert reply.get("error") == error, (graph_id, reply)

    asyncio.run(main())
    begun = {"job-new", "job-closed"} if create else set()
    assert set(system.graph_ids()) == {"job-empty", "job-checked", *begun}


@pytest.mark.parametrize(
    ("options", "named"),
    [([], "--graph"), (["--graph", ""], "name the graphs"), (["-g", "g", "--create"], "an agent")],
)
def test_a_wrong_start_says_what_is_missing(log_path, options, named):
    done = run_cli("mcp", log_path, *options, text=True)
    assert (done.returncode, named in done.stderr, log_path.exists()) == (2, True, False)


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
        async with start_server(log_path, "--graph", "*") as client:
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
    server = start_python("-P", "-m", "graphfold.cli", "mcp", log_path, "--graph", "g")
    print('{"jsonrpc": "2.0", "id": 1, "method": "ping"}', file=server.process.stdin, flush=True)
    assert json.loads(server.line())["id"] == 1
    if ending == "closed input":
        server.process.stdin.close()
    else:
        server.process.send_signal(getattr(signal, ending))
    assert server.wait() == {"closed input": 0, "SIGTERM": 143, "SIGKILL": -9}[ending]
    # The command runs in a child, and the output ends only when that has gone too.
    assert (server.process.stdout.read(), server.stderr) == ("", "")
