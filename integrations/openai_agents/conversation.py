"""The run of an agent that the caller is in, and the SDK's callbacks as its steps."""

import copy
import inspect
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, TypeVar, cast

from agents import Agent, RunContextWrapper

from ...actors import Run, current_run
from ..calls import Conversation, fingerprint, next_name

T = TypeVar("T")

# Marks what is already made of steps, since an agent as a tool gets its parent's RunConfig.
WRAPPED = "graphfold_wrapped"
# Only these see a reply before the SDK finds it unusable.
AFTER_A_REPLY = ("agent.on_llm_end", "run.on_llm_end")


class AgentRun(Conversation):
    def __init__(self, run: Run, agent: Agent[Any], input: Any, context: Any, session: Any) -> None:
        items, prompt = items_of(input), since_the_prompt(input)[:1]
        label = f"{agent.name}-{fingerprint([item.get('content') for item in prompt])}"
        state = cast("Any", context).context if isinstance(context, RunContextWrapper) else context
        call = getattr(cast("Any", context), "tool_call_id", None)
        history = [item for item in items if item not in prompt]
        super().__init__(
            run, label, state, history, call, getattr(session, "__dict__", {}).get("session_id")
        )
        self.prompt = prompt
        # The agent whose turn it is.
        self.agent = agent
        # By the id of each agent that it may hand off to: that agent, and its durable copy.
        self.copies: dict[int, tuple[Agent[Any], Agent[Any]]] = {}

    def label(self, what: str) -> str:
        number = f".{self.number}" if self.number > 1 and self.is_new else ""
        return f"{self.agent.name}{number}/{what}"

    async def call(self, what: str, function: Callable[[], Any], owner: object = None) -> Any:
        """Calls a plain or async callback as a step."""

        async def call() -> Any:
            return await result_of(function())

        if what in AFTER_A_REPLY and self.reply is not None:
            return await self.callback(f"{self.reply}/{what}", call, owner=owner)
        return await self.callback(next_name(self.run, self.prefix + what), call, owner=owner)


agent_run: ContextVar[AgentRun | None] = ContextVar("agent_run", default=None)


def current() -> AgentRun | None:
    found = agent_run.get()
    return found if found is not None and found.run is current_run() else None


async def result_of(value: Any) -> Any:
    return await value if inspect.isawaitable(value) else value


def items_of(input: Any) -> list[dict[str, Any]]:
    return [{"role": "user", "content": input}] if isinstance(input, str) else input


def since_the_prompt(input: Any) -> list[dict[str, Any]]:
    items = items_of(input)
    prompts = [place for place, item in enumerate(items) if item.get("role") == "user"]
    return items[prompts[-1] if prompts else 0 :]


def as_step(what: str, function: Callable[..., Any], owner: object = None) -> Callable[..., Any]:
    """The callback, as a step wherever it is called in a durable agent's run."""
    if hasattr(function, WRAPPED):
        return function

    async def call(*args: Any, **options: Any) -> Any:
        if (conversation := current()) is None:
            return await result_of(function(*args, **options))
        # Those of a tool call run beside those of others.
        first = [*args, *options.values()][0]
        context = first.context if what.startswith("tool-") else first
        call_id = getattr(context, "tool_call_id", None) if "tool" in what else None
        label = f"{what}:{call_id}" if call_id else what
        return await conversation.call(label, lambda: function(*args, **options), owner)

    setattr(call, WRAPPED, True)
    return call


def durable_guardrails(kind: str, guardrails: list[T] | None) -> list[T]:
    copies: list[Any] = [copy.copy(each) for each in guardrails or ()]
    for each in copies:
        each.name = each.get_name()
        each.guardrail_function = as_step(f"{kind}:{each.name}", each.guardrail_function)
    return copies


def durable_hooks(kind: str, hooks: T) -> T:
    """Hooks of the same class, whose own methods are steps that call those of the original."""
    if hooks is None or hasattr(hooks, WRAPPED):
        return hooks
    copied = copy.copy(hooks)
    for name in dir(hooks):
        method = getattr(hooks, name) if name.startswith("on_") else None
        if callable(method) and getattr(method, "__module__", None) != "agents.lifecycle":
            vars(copied)[name] = as_step(f"{kind}.{name}", method, hooks)
    vars(copied)[WRAPPED] = True
    return copied
