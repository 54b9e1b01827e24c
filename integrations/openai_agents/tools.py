"""Function tools whose calls are steps, and whose approvals are waits."""

import copy
import json
from contextlib import suppress
from functools import partial
from typing import Any, cast

import agents
import jsonschema
from agents import FunctionTool, HostedMCPTool, Tool, ToolGuardrailFunctionOutput
from agents.tool import invoke_function_tool
from agents.tool_context import ToolContext
from pydantic_core import to_jsonable_python

from ...actors import Cancelled, Fatal, RetryAfter, Skip, StepFailed
from ...eventlog import GraphError
from ..calls import fingerprint, next_name
from ..objects import Unstorable, dump, load
from .conversation import AgentRun, durable_guardrails, result_of

# The key of a stored output that is no JSON value.
_OBJECT = "graphfold_object"

_FOR_THE_RUN = ("run_stopped", "wait_inside_step", "duplicate_step", "would_block_loop")
_CONTENT = (agents.ToolOutputText, agents.ToolOutputImage, agents.ToolOutputFileContent)
_OTHER_LOCAL_TOOLS = (
    agents.ApplyPatchTool,
    agents.ComputerTool,
    agents.CustomTool,
    agents.LocalShellTool,
)


def durable_tool(conversation: AgentRun, tool: Tool) -> Tool:
    if isinstance(tool, FunctionTool):
        return _DurableCalls(conversation, tool).as_tool()
    if isinstance(tool, HostedMCPTool):
        hosted = copy.copy(tool)
        hosted.on_approval_request = partial(_approve_hosted, conversation, tool)
        return hosted
    is_local = isinstance(tool, _OTHER_LOCAL_TOOLS) or getattr(tool, "executor", None)
    if is_local and conversation.began_in is None:
        raise Fatal(
            f"Agent {conversation.agent.name!r} has a {type(tool).__name__}, whose calls a replay "
            "would repeat. Give it a function tool in its place, or run that agent inside one."
        )
    return tool  # It runs at the provider, or within a step.


async def _approve_hosted(
    conversation: AgentRun, tool: HostedMCPTool, request: agents.MCPToolApprovalRequest
) -> agents.MCPToolApprovalFunctionResult:
    call, conversation.has_acted = request.data, True
    what = f"approve:{call.name}:{call.id}-{fingerprint(call.arguments)}"
    if tool.on_approval_request is not None:
        return await conversation.call(what, partial(tool.on_approval_request, request))
    name, arguments = f"{call.server_label}.{call.name}", _parsed(call.arguments)
    refusal = await conversation.ask_approval(conversation.label(what), name, arguments)
    return {"approve": True} if refusal is None else {"approve": False, "reason": refusal}


class _DurableCalls:
    def __init__(self, conversation: AgentRun, tool: FunctionTool) -> None:
        self._conversation = conversation
        self._tool = copy.copy(tool)
        self._invoker: Any = self._tool.on_invoke_tool
        if (report := getattr(self._invoker, "_on_handled_error", None)) is not None:
            self._invoker._on_handled_error = partial(_raise_if_meant_for_the_run, report)

    def as_tool(self) -> FunctionTool:
        tool = copy.copy(self._tool)
        tool.on_invoke_tool = self._invoke
        if not getattr(tool, "_is_agent_tool", False):
            tool.timeout_seconds = None  # It applies inside the step, so that its end is stored.
        tool.tool_input_guardrails = durable_guardrails("tool-input", tool.tool_input_guardrails)
        tool.tool_output_guardrails = durable_guardrails("tool-output", tool.tool_output_guardrails)
        if tool.needs_approval is not False:
            # The SDK would end its run to ask. A guardrail can wait, and can refuse one call.
            tool.needs_approval = False
            approval = agents.ToolInputGuardrail[Any](self._approve, "graphfold approval")
            tool.tool_input_guardrails = [approval, *(tool.tool_input_guardrails or ())]
        if tool.output_json_schema is not None:
            errors = agents.ToolOutputGuardrail[Any](_pass_error_text, "graphfold error text")
            tool.tool_output_guardrails = [*(tool.tool_output_guardrails or ()), errors]
        return tool

    def _label(self, context: ToolContext[Any], purpose: str = "") -> str:
        # Some servers use a call's id again, and an approval must not pass to other arguments.
        call = f"{self._tool.name}:{context.tool_call_id}-{fingerprint(context.tool_arguments)}"
        return self._conversation.label(purpose + call)

    async def _invoke(self, context: ToolContext[Any], arguments: str) -> Any:
        conversation, tool = self._conversation, self._tool
        conversation.has_acted = True
        name = next_name(conversation.run, self._label(context))
        call = partial(
            invoke_function_tool, function_tool=tool, context=context, arguments=arguments
        )
        # An agent has steps of its own, so that it can wait. Release 2 made a plain one a step.
        if getattr(tool, "_is_agent_tool", False) and name not in conversation.run.steps:
            return await self._invoker(context, arguments)

        async def step() -> object:
            output = await call()
            return (
                _storable(output) if tool.output_json_schema is None else to_jsonable_python(output)
            )

        is_plain = getattr(self._invoker, "__agents_sync_function_tool__", False)
        stored = await conversation.step(name, step, may_block=is_plain)
        return load(stored[_OBJECT]) if _is_object(stored) else stored

    async def _approve(self, data: agents.ToolInputGuardrailData) -> ToolGuardrailFunctionOutput:
        conversation, context, refusal = self._conversation, data.context, None
        arguments = _parsed(context.tool_arguments)
        is_needed = self._tool.needs_approval is True or await conversation.step(
            next_name(conversation.run, self._label(context, "needs-approval:")),
            partial(self._needs_approval, context, arguments),
        )
        if is_needed:
            label = self._label(context, "approve:")
            refusal = await conversation.ask_approval(label, self._tool.name, arguments)
        if refusal is None:
            return ToolGuardrailFunctionOutput.allow()
        return ToolGuardrailFunctionOutput.reject_content(refusal)

    async def _needs_approval(self, context: ToolContext[Any], arguments: Any) -> bool:
        """As in the SDK, a rule is not trusted with arguments that the tool would first convert."""
        try:
            jsonschema.validate(arguments, self._tool.params_json_schema)
        except jsonschema.ValidationError:
            return True
        answer = cast("Any", self._tool.needs_approval)(context, arguments, context.tool_call_id)
        return bool(await result_of(answer))


def is_meant_for_the_run(error: BaseException | None) -> bool:
    """Told of such an error, a model might repeat an effect that is in doubt."""
    if isinstance(error, StepFailed):
        return error.fatal or error.outcome_unknown or error.retry_after is not None
    reason = error.reason if isinstance(error, GraphError) else None
    return isinstance(error, Cancelled | Fatal | RetryAfter | Skip) or reason in _FOR_THE_RUN


def _raise_if_meant_for_the_run(report: Any, tool: Any, error: Exception, *call: Any) -> None:
    """The SDK reports a tool's error here, before it tells the model."""
    if is_meant_for_the_run(error):
        raise error
    report(tool, error, *call)


def _parsed(arguments: str) -> object:
    with suppress(ValueError):
        return json.loads(arguments, parse_constant=str)
    return arguments


def _is_object(stored: Any) -> bool:
    return isinstance(stored, dict) and _OBJECT in stored


def _storable(output: Any) -> object:
    """JSON from which the SDK makes the same message as from the output itself."""
    parts: Any = output if type(output) in (list, tuple) else [output]
    if any(isinstance(part, _CONTENT) for part in parts):
        return to_jsonable_python(output, exclude_none=True)
    with suppress(TypeError, ValueError):
        if repr(json.loads(json.dumps(output, allow_nan=False))) == repr(output) and not _is_object(
            output
        ):
            return output
    with suppress(Unstorable):
        if str(load(stored := dump(output))) == str(output):
            return {_OBJECT: stored}
    return str(output)


def _pass_error_text(data: agents.ToolOutputGuardrailData) -> ToolGuardrailFunctionOutput:
    """The SDK exempts a failed call's message from the output schema, but not once it is stored."""
    if isinstance(data.output, str) and not data.output.lstrip().startswith("{"):
        return ToolGuardrailFunctionOutput.reject_content(data.output)
    return ToolGuardrailFunctionOutput.allow()
