"""What a model may send. The same structs check a call and give its JSON Schema."""

from typing import Annotated, Any, Literal, cast

import msgspec
from msgspec import Meta

MAX_ADDED, MAX_STOPS, MAX_INPUTS = 32, 20, 64

State = Literal["pending", "running", "completed", "failed", "skipped", "stopped", "superseded"]
Reason = Annotated[str, Meta(max_length=4000, description="Why. It goes into the log.")]
Cursor = Annotated[str | int | None, Meta(description="The next_cursor of the page before.")]


class Arguments(msgspec.Struct, forbid_unknown_fields=True):
    pass


class View(Arguments):
    state: Annotated[State | None, Meta(description="List only work in this state.")] = None
    cursor: Cursor = None


class NewWork(Arguments):
    work_id: Annotated[str, Meta(description="A new id of your choice.")]
    agent: Annotated[str, Meta(description="The agent that does it.")]
    instruction: str = ""
    args: Annotated[
        dict[str, Any] | None, Meta(description="Data for the agent, if it takes any.")
    ] = None
    after: Annotated[
        tuple[str, ...],
        Meta(max_length=MAX_INPUTS, description="Work to wait for. The agent gets its outputs."),
    ] = ()
    join: Annotated[
        Literal["all_completed", "all_settled"],
        Meta(description="With all_settled it also runs when some of `after` failed."),
    ] = "all_completed"
    replaces: Annotated[
        str | None, Meta(description="Work that this stops, and whose dependents it takes over.")
    ] = None


class StopWork(Arguments):
    work_id: str
    reason: Reason = ""
    cascade: Annotated[bool, Meta(description="Also stop all that depends on it.")] = False


class FinishGraph(Arguments):
    result_ids: Annotated[
        tuple[str, ...],
        Meta(max_length=MAX_INPUTS, description="The ended work whose outputs are the result."),
    ] = ()
    reason: Reason = ""


class UpdateGraph(Arguments):
    add_work: Annotated[tuple[NewWork, ...], Meta(max_length=MAX_ADDED)] = ()
    stop: Annotated[tuple[StopWork, ...], Meta(max_length=MAX_STOPS)] = ()
    finish: Annotated[
        FinishGraph | None, Meta(description="Closes the graph for good. Not with add_work.")
    ] = None
    reason: Reason = ""


class Yield(Arguments):
    reason: Annotated[str, Meta(description="What you wait for.")] = ""


class ReadOutput(Arguments):
    work_id: str
    offset: Annotated[int, Meta(ge=0, description="The next_offset of the page before.")] = 0


def schema_of(arguments: type[Arguments]) -> dict[str, Any]:
    """A JSON Schema with no references, which not every model's server follows."""
    (schema,), definitions = msgspec.json.schema_components([arguments], ref_template="{name}")

    def inline(node: Any) -> Any:
        if isinstance(node, list | tuple):
            return [inline(child) for child in cast("list[Any]", node)]
        if not isinstance(node, dict):
            return node
        fields = cast("dict[str, Any]", node)
        if "$ref" in fields:
            fields = definitions[fields["$ref"]] | fields
        return {key: inline(value) for key, value in fields.items() if key not in ("$ref", "title")}

    return inline(schema)
