"""What a log says, read as an auditor would."""

from graphfold.eventlog import EventLog
from graphfold.projections import replay
from graphfold.projections.content.timeline import graph_events


def stored_work(path, graph_id="g"):
    """Work id → its row of the readiness view."""
    with EventLog.open(path, readonly=True) as log:
        return {row.work_id: row for row in replay(log, graph_id).readiness.work}


def stored_events(path, graph_id=None):
    with EventLog.open(path, readonly=True) as log:
        return [
            event for frame in log.frames(graph_id) for event in graph_events(frame, log.payload)
        ]


def completed(path, graph_id="g"):
    return {name for name, row in stored_work(path, graph_id).items() if row.state == "completed"}
