"""A supervisor grows a graph: it plans, replaces a failure, follows up, and finishes.

    python examples/supervisor.py [STATE_DIRECTORY]

The agents are plain functions over a small table, so this needs no key and no network. Kill it
and run it again, and it goes on where it was. Once it has finished, it only prints the report.
"""

import sys

from graphfold.actors import Finish, Run, System, Turn, Work

HARBOURS = ["Eastport", "Northquay", "Southbay"]
# Metres between low and high water. Southbay has no gauge, and Northquay's has one reading.
GAUGES = {"Eastport": [5.4, 5.7, 5.4], "Northquay": [9.0]}
ARCHIVE = {"Northquay": [3.1, 2.9], "Southbay": [1.2, 1.4, 1.3]}
ENOUGH_READINGS = 3


def read_gauge(run: Run) -> list[float]:
    if run.args not in GAUGES:
        raise LookupError(f"{run.args} has no gauge")
    return GAUGES[run.args]


def read_archive(run: Run) -> list[float]:
    earlier = [reading for readings in run.inputs.values() for reading in readings]
    return earlier + ARCHIVE[run.args]


def write_report(run: Run) -> str:
    lines = []
    for harbour, readings in zip(run.args, run.inputs.values(), strict=True):
        median = sorted(readings)[len(readings) // 2]
        lines.append(f"{harbour}: {median} m, from {len(readings)} readings")
    return "\n".join(lines)


def supervise(turn: Turn) -> None:
    """Decides from the view alone, so a turn that is repeated after a crash needs no memory."""
    states = {row.work_id: row.state for row in turn.view.readiness.work}

    def decide(reason: str, **update) -> None:
        print(f"supervisor: {reason}")
        turn.schedule_update(**update, reason=reason)

    if not states:
        decide("read every gauge", add_work=[Work(h, agent="gauge", args=h) for h in HARBOURS])
        return
    if states.get("report") == "completed":
        decide("the report is done", finish=Finish(["report"]))
        return

    sources = []
    for harbour in HARBOURS:
        archive = f"{harbour} archive"
        if states.get(archive) == "completed":
            sources.append(archive)
        elif archive in states:
            continue
        elif states[harbour] == "failed":
            decide(
                f"replace {harbour} ({turn.graph.work(harbour).error})",
                add_work=[Work(archive, agent="archive", args=harbour, replaces=harbour)],
            )
        elif states[harbour] == "completed":
            if len(turn.graph.output(harbour)) >= ENOUGH_READINGS:
                sources.append(harbour)
                continue
            # `operator` keeps the follow-up in the session that took the first readings.
            follow_up = Work(
                archive, agent="archive", args=harbour, operator=harbour, after=[harbour]
            )
            decide(f"follow up on {harbour} (too few readings)", add_work=[follow_up])

    if len(sources) == len(HARBOURS) and "report" not in states:
        report = Work("report", agent="writer", args=HARBOURS, after=sources)
        decide("write the report", add_work=[report])


AGENTS = {"gauge": read_gauge, "archive": read_archive, "writer": write_report}


def main(state_directory: str = "supervisor-state") -> None:
    with System(state_directory, agents=AGENTS, supervisor=supervise) as system:
        graph = system.graph("tides")
        result = graph.reconcile_and_wait()
        if not graph.is_closed:
            sys.exit(f"{result.status}: {result.supervisor_error or result.failures}")
        print(graph.output("report"))


if __name__ == "__main__":
    main(*sys.argv[1:])
