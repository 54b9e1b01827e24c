"""A run in words, a line for each thing that happens, for reading a failure."""

from graphfold.actors.protocol import messages as m
from graphfold.actors.protocol.work import UpdateRequest


class Trace:
    def __init__(self, write):
        self._write = write
        self.now = 0.0

    def note(self, kind, *details):
        self._write(f"{self.now:9.2f}  {kind} {' '.join(map(_brief, details))}")

    def committed(self, graph_id, position, event):
        self.note(f"    log {position} {graph_id}", event)

    def heard(self, message):
        self.note("  coordinator hears", message)

    def asked(self, effect):
        self.note("  coordinator asks", effect)


def _brief(value):
    match value:
        case list() | tuple():
            return f"[{', '.join(map(_brief, value))}]"
        case m.Task() | m.Candidate():
            return f"{value.graph_id}/{value.node.work_id} ticket {value.ticket}"
        case m.Commit():
            return f"Commit {' '.join(type(entry[2]).__name__ for entry in value.commands)}"
        case m.Committed():
            upto = value.frames[-1].last_position if value.frames else "nothing"
            results = [getattr(each, "reason", "ok") for _, each in value.results]
            return f"Committed {upto} woken={value.woken} results={results}"
        case m.Loaded():
            return f"Loaded {value.graph_id}"
        case UpdateRequest():
            return _brief([*value.added, *value.stops, value.finish or ""])
    if not hasattr(value, "__struct_fields__"):
        return "function" if callable(value) else str(value).removeprefix("graph_")[:60]
    name = value.__struct_config__.tag or type(value).__name__
    fields = ((field, getattr(value, field)) for field in value.__struct_fields__)
    shown = (f"{field}={_brief(part)}" for field, part in fields if _is_telling(field, part))
    return f"{name}({' '.join(shown)})"


def _is_telling(field, part):
    is_derived = isinstance(part, str) and part.startswith(("graph_", "sha256:", "graphfold:"))
    is_default = part in ("all_completed", "safe")
    is_bulky = isinstance(part, bytes) or field in ("prompt", "edges", "source", "size")
    return bool(part) and not (is_derived or is_default or is_bulky)
