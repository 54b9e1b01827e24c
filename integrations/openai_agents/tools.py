"""Function tools whose calls are steps, and whose approvals are waits."""

import copy
import inspect
import json
from contextlib import suppress
from functools import partial
from typing import Any, cast

import agents
import jsonschema
from agents import FunctionTool, Tool, ToolGuardrailFunctionOutput, Usage, UserError
from agents.tool import invoke_function_tool
from agents.tool_context import ToolContext
from pydantic_core import to_jsonable_python

from ...actors import Run
from ..calls import ask_approval, call_step, fingerprint, next_name, spend_tokens
from .model import note_spent, spent_in_tool

# Marks a tool that runs a durable agent. It is no step itself, so that the agent can wait.
HAS_OWN_STEPS = "graphfold_has_own_steps"

_CONTENT = (agents.ToolOutputText, agents.ToolOutputImage, agents.ToolOutputFileContent)
_OTHER_LOCAL_TOOLS = (
    agents.ApplyPatchTool,
    agents.ComputerTool,
    agents.CustomTool,
    agents.LocalShellTool,
)


def durable_tool(run: Run, agent_name: str, tool: Tool) -> Tool:
    if isinstance(tool, FunctionTool):
        return _DurableCalls(run, agent_name, tool).as_tool()
    if isinstance(tool, _OTHER_LOCAL_TOOLS) or getattr(tool, "executor", None):
        raise UserError(
            f"Agent {agent_name!r} has a {type(tool).__name__}, whose calls a replay would repeat. "
            "Give it a function tool in its place."
        )
    return tool  # It runs at the provider, within the model's step.


class _DurableCalls:
    def __init__(self, run: Run, agent_name: str, tool: FunctionTool) -> None:
        self._run = run
        self._agent_name = agent_name
        self._tool = tool

    def as_tool(self) -> FunctionTool:
        tool = copy.copy(self._tool)
        if HAS_OWN_STEPS not in vars(tool):
            tool.on_invoke_tool = self._invoke
            tool.timeout_seconds = None  # It applies inside the step, so that its end is stored.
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
        return f"{self._agent_name}/{purpose}{call}"

    async def _invoke(self, context: ToolContext[Any], arguments: str) -> Any:
        _refuse_another_model(context)
        # An agent that runs inside the tool adds to this, apart from the calls beside it.
        total, context.usage = context.usage, Usage()
        try:
            name = next_name(self._run, self._label(context))
            return await call_step(self._run, name, partial(self._call, context, arguments))
        finally:
            note_spent(context.usage.input_tokens, context.usage.output_tokens)
            total.add(context.usage)
            context.usage = total

    async def _call(self, context: ToolContext[Any], arguments: str) -> object:
        spent = Usage()
        token = spent_in_tool.set(spent)
        try:
            output = await invoke_function_tool(
                function_tool=self._tool, context=context, arguments=arguments
            )
        finally:
            spent_in_tool.reset(token)
        spend_tokens(
            self._run,
            max(0, context.usage.input_tokens - spent.input_tokens),
            max(0, context.usage.output_tokens - spent.output_tokens),
        )
        if self._tool.output_json_schema is not None:
            return to_jsonable_python(output)
        return _storable(output)

    async def _approve(self, data: agents.ToolInputGuardrailData) -> ToolGuardrailFunctionOutput:
        context, refusal = data.context, None
        _refuse_another_model(context)
        arguments: object = context.tool_arguments
        with suppress(ValueError):
            arguments = json.loads(context.tool_arguments, parse_constant=str)
        is_needed = self._tool.needs_approval is True or await call_step(
            self._run,
            next_name(self._run, self._label(context, "needs-approval:")),
            partial(self._needs_approval, context, arguments),
        )
        if is_needed:
            label = self._label(context, "approve:")
            refusal = await ask_approval(self._run, label, self._tool.name, arguments)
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
        return bool(await answer if inspect.isawaitable(answer) else answer)


def _refuse_another_model(context: ToolContext[Any]) -> None:
    """A tool call is the first place where the SDK shows its RunConfig."""
    if context.run_config is not None and context.run_config.model is not None:
        raise UserError(
            "RunConfig(model=...) replaces the durable model, so a replay would repeat every call. "
            "Set the model on the agent."
        )


def _storable(output: Any) -> object:
    """JSON from which the SDK makes the same message as from the output itself."""
    parts: Any = output if type(output) in (list, tuple) else [output]
    if any(isinstance(part, _CONTENT) for part in parts):
        return to_jsonable_python(output, exclude_none=True)
    with suppress(TypeError, ValueError):
        if repr(json.loads(json.dumps(output, allow_nan=False))) == repr(output):
            return output
    return str(output)


def _pass_error_text(data: agents.ToolOutputGuardrailData) -> ToolGuardrailFunctionOutput:
    """The SDK exempts a failed call's message from the output schema, but not once it is stored."""
    if isinstance(data.output, str) and not data.output.lstrip().startswith("{"):
        return ToolGuardrailFunctionOutput.reject_content(data.output)
    return ToolGuardrailFunctionOutput.allow()
