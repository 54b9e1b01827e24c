"""Reading an output or a record straight from a log, with no system."""

from typing import Any

from ..eventlog.errors import GraphError
from ..eventlog.limits import check_id, check_work_ref
from ..eventlog.payloads import convert_value
from ..eventlog.storage.reader import EventLog
from .content.values import failure_behind, value_of
from .content.work import look_up_output
from .replay import check_log
from .state.load import load_graph


def read_output(log: EventLog, graph_id: str, work_id: str, *, type: Any = None) -> Any:
    """What `graph.output` gives: the stored result, or an error that says why there is none."""
    work_id = check_work_ref(work_id)
    output = look_up_output(load_graph(check_log(log), graph_id), work_id, log.payload)()
    return convert_value(output, type, f"the output of {work_id!r}")


def read_record(log: EventLog, graph_id: str, record_id: str) -> Any:
    """A record's value. That of a run that failed or was stopped is its `Failure`."""
    record_id = check_id(record_id, "the record id")
    ref = load_graph(check_log(log), graph_id).records.get(record_id)
    if ref is None:
        raise GraphError(
            "record_not_found",
            f"graph {graph_id!r} has no record {record_id!r}. Its view lists those that it has.",
        )
    if ref.event.facet in ("failed", "cancelled"):
        return failure_behind(ref, "", log.payload)
    return value_of(ref, log.payload)
