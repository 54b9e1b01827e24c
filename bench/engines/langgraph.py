"""LangGraph on its SQLite checkpointer, with durability="sync".

The functional API is left out: it starts a task before the previous task's result is committed.
"""

import operator
import time
from collections.abc import Callable
from contextlib import closing
from pathlib import Path
from typing import Annotated, Any, TypedDict

from langgraph.checkpoint.sqlite import SqliteSaver
from langgraph.graph import END, START, StateGraph
from langgraph.types import Command, Send

from ..checks import expect
from ..workloads import Workload
from .sqlite import check_durable, connect_durably


class ChainState(TypedDict):
    depth: int


class JoinState(TypedDict, total=False):
    outputs: Annotated[list[int], operator.add]
    depth: int


def chain_of_nodes(directory: Path, workload: Workload) -> float:
    """One node for each step."""
    (task_ids,) = workload.chains()
    builder = StateGraph(ChainState)
    builder.add_sequence([(task_id, _chain_node(workload, task_id)) for task_id in task_ids])
    builder.add_edge(START, task_ids[0])
    seconds, state = _invoke(directory, builder, {"depth": 0}, checkpoints=len(task_ids))
    workload.check({task_ids[-1]: state["depth"]})
    return seconds


def self_loop(directory: Path, workload: Workload) -> float:
    """One node that runs every step, which keeps the checkpoints small."""
    (task_ids,) = workload.chains()
    builder = _loop(workload, task_ids)
    seconds, state = _invoke(directory, builder, {"depth": 0}, checkpoints=len(task_ids))
    workload.check({task_ids[-1]: state["depth"]})
    return seconds


def fan_out(directory: Path, workload: Workload) -> float:
    """One `Send` for each branch, which is LangGraph's map-reduce."""
    (join_id,) = workload.final_ids()
    branch_ids = workload.tasks[join_id].parents
    builder = StateGraph(JoinState)
    builder.add_node("branch", lambda task_id: {"outputs": [workload.step(task_id, ())]})
    builder.add_node("join", lambda state: {"depth": workload.step(join_id, state["outputs"])})
    builder.add_conditional_edges(START, lambda _: [Send("branch", id_) for id_ in branch_ids])
    builder.add_edge("branch", "join")
    seconds, state = _invoke(directory, builder, {"outputs": []}, checkpoints=2)
    workload.check({join_id: state["depth"]})
    return seconds


def chains_as_subgraphs(directory: Path, workload: Workload) -> float:
    """A subgraph for each chain, so that no step waits for the other chains' superstep."""
    chains = workload.chains()
    builder = StateGraph(JoinState)
    for task_ids in chains:
        builder.add_node(task_ids[-1], _subgraph_node(workload, task_ids))
        builder.add_edge(START, task_ids[-1])
    # A subgraph holds a thread while it runs, and its checkpoints need others.
    seconds, state = _invoke(
        directory, builder, {"outputs": []}, checkpoints=len(workload.tasks), slots=3 * len(chains)
    )
    workload.check(dict(zip(workload.final_ids(), state["outputs"], strict=True)))
    return seconds


def _step(workload: Workload, task_id: str, state: ChainState) -> ChainState:
    return {"depth": workload.step(task_id, [state["depth"]] if state["depth"] else [])}


def _chain_node(workload: Workload, task_id: str) -> Callable[[ChainState], ChainState]:
    return lambda state: _step(workload, task_id, state)


def _loop(workload: Workload, task_ids: list[str]) -> StateGraph:
    def next_step(state: ChainState) -> Command:
        update = _step(workload, task_ids[state["depth"]], state)
        return Command(update=update, goto="step" if update["depth"] < len(task_ids) else END)

    builder = StateGraph(ChainState)
    builder.add_node("step", next_step)
    builder.add_edge(START, "step")
    return builder


def _subgraph_node(workload: Workload, task_ids: list[str]) -> Callable[[JoinState], JoinState]:
    subgraph = _loop(workload, task_ids).compile()
    return lambda _: {"outputs": [subgraph.invoke({"depth": 0}, durability="sync")["depth"]]}


def _invoke(
    directory: Path, builder: StateGraph, state: dict[str, Any], checkpoints: int, slots: int = 32
) -> tuple[float, dict[str, Any]]:
    """Run the graph, and require that it stored at least this many checkpoints."""
    with closing(connect_durably(directory / "langgraph.sqlite")) as connection:
        saver = SqliteSaver(connection)
        saver.setup()
        graph = builder.compile(checkpointer=saver)
        config = {
            "configurable": {"thread_id": "bench"},
            "recursion_limit": checkpoints + 10,
            "max_concurrency": slots,
        }
        started = time.perf_counter()
        final_state = graph.invoke(state, config, durability="sync")
        seconds = time.perf_counter() - started
        check_durable(connection)
        (stored,) = connection.execute("SELECT count(*) FROM checkpoints").fetchone()
    expect(f"at least {checkpoints} checkpoints stored", stored >= checkpoints, True)
    return seconds, final_state
