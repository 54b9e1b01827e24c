"""The SDK's runner, which is the one place that sees a run's config, session and hooks."""

import copy
from collections.abc import AsyncIterator, Callable, Generator
from contextlib import aclosing, contextmanager
from typing import Any, cast

from agents import (
    Agent,
    AgentsException,
    ModelBehaviorError,
    ModelRefusalError,
    RunConfig,
    RunState,
)
from agents.run import AgentRunner, get_default_agent_runner, set_default_agent_runner
from agents.tool_context import ToolContext

from ...actors import Fatal, current_run
from ..calls import has_callback_steps, is_in_step
from .agent import DurableAgent, durable_copy
from .conversation import (
    AgentRun,
    agent_run,
    as_step,
    current,
    durable_guardrails,
    durable_hooks,
)
from .model import DurableProvider, durable_model
from .session import durable_session, refuse_session
from .tools import is_meant_for_the_run


def install() -> None:
    if not isinstance(runner := get_default_agent_runner(), _DurableRunner):
        set_default_agent_runner(_DurableRunner(runner))


class _DurableRunner(AgentRunner):
    """Leaves all to the runner that it replaced, but for a durable agent in a run."""

    def __init__(self, runner: AgentRunner) -> None:
        self._runner = runner

    async def run(self, starting_agent: Agent[Any], input: Any, **options: Any) -> Any:
        with _running(starting_agent, input, options) as conversation:
            if conversation is None:
                return await self._runner.run(starting_agent, input, **options)
            try:
                return _finished(await self._runner.run(conversation.agent, input, **options))
            except AgentsException as error:
                raise await _error_for(conversation, error)  # noqa: B904
            finally:
                await options["run_config"].model_provider.close_if_ours()

    def run_sync(self, starting_agent: Agent[Any], input: Any, **options: Any) -> Any:
        # The SDK's own calls `run`.
        run_sync = super().run_sync if current_run() else self._runner.run_sync
        return run_sync(starting_agent, input, **options)

    def run_streamed(self, starting_agent: Agent[Any], input: Any, **options: Any) -> Any:
        with _running(starting_agent, input, options) as conversation:
            if conversation is None:
                return self._runner.run_streamed(starting_agent, input, **options)
            result = self._runner.run_streamed(conversation.agent, input, **options)
        events: Callable[[], Any] = result.stream_events

        async def stream_events() -> AsyncIterator[Any]:
            try:
                async with aclosing(events()) as stream:
                    async for event in stream:
                        yield event
            except AgentsException as error:
                raise await _error_for(conversation, error)  # noqa: B904
            finally:
                if result.is_complete:
                    await options["run_config"].model_provider.close_if_ours()
            _finished(result)

        result.stream_events = stream_events
        return result


@contextmanager
def _running(agent: Agent[Any], input: Any, options: dict[str, Any]) -> Generator[AgentRun | None]:
    """Puts durable options in the place of those given, unless the agent is to run as it is."""
    run, conversation = current_run(), None
    # An agent that a durable one runs, as a tool, in a tool or in a guardrail, is durable too.
    if run is not None and (
        isinstance(agent, DurableAgent)
        or (
            current()
            and (isinstance(options.get("context"), ToolContext) or has_callback_steps(run))
        )
    ):
        config = _durable_config(options.get("run_config"))
        _refuse(input, config, is_in_step(run))
        session, handlers = options.get("session"), options.get("error_handlers")
        refuse_session(session, is_in_step(run))
        conversation = AgentRun(run, agent, input, options.get("context"), session)
        conversation.agent = durable_copy(conversation, agent)
        options.update(
            run_config=config,
            session=durable_session(conversation, session),
            hooks=durable_hooks("run", options.get("hooks")),
            error_handlers=handlers and {k: as_step(f"on-{k}", f) for k, f in handlers.items()},
        )
    token = agent_run.set(conversation)
    try:
        yield conversation
    finally:
        agent_run.reset(token)


def _durable_config(given: RunConfig | dict[str, Any] | None) -> RunConfig:
    config = copy.copy(given) if isinstance(given, RunConfig) else RunConfig(**given or {})
    is_ours = not isinstance(given, RunConfig) and "model_provider" not in (given or {})
    config.model_provider = DurableProvider(config.model_provider, is_ours)
    config.model = durable_model(config.model)
    config.input_guardrails = durable_guardrails("input", config.input_guardrails)
    config.output_guardrails = durable_guardrails("output", config.output_guardrails)
    return config


def _refuse(input: Any, config: RunConfig, is_in_step: bool) -> None:
    if isinstance(input, RunState):
        raise Fatal(
            "A durable agent resumes from the log, and takes no RunState. Pass the first input "
            "again, and answer its approvals with graph.send()."
        )
    if config.input_queue is not None:
        raise Fatal(
            "A replay would lack what RunConfig(input_queue=...) delivered. "
            "Take messages with run.aio.receive(), and pass each to Runner.run()."
        )
    if config.sandbox is not None and not is_in_step:
        raise Fatal(
            "A replay would lack the state of RunConfig(sandbox=...). "
            "Run that agent inside a step or a function tool."
        )


async def _error_for(conversation: AgentRun, error: Exception) -> BaseException:
    if isinstance(error, ModelBehaviorError | ModelRefusalError):
        return await conversation.reject(error)
    # The SDK wraps a tool's error, which would hide a `Fatal` or a `Skip`.
    cause = error.__cause__
    return cause if cause and is_meant_for_the_run(cause) else error


def _finished(result: Any) -> Any:
    """A run that ends early has no output, and the work must not complete with None."""
    if result.interruptions or getattr(result, "checkpoint_reason", None):
        tools = ", ".join(repr(each.tool_name) for each in cast("list[Any]", result.interruptions))
        raise Fatal(
            f"The agent stopped at {f'an approval of {tools}' if tools else 'a checkpoint'}, which "
            "is not durable. Only a function tool or an MCP tool can wait for an approval."
        )
    return result
