"""A session whose reads and writes are steps."""

import functools
from typing import Any

from agents import OpenAIConversationsSession

from ...actors import Fatal
from .conversation import AgentRun, result_of

_METHODS = ("get_items", "add_items", "pop_item", "clear_session")


def refuse_session(session: Any, is_in_step: bool) -> None:
    if (remedy := _remedy_for(session)) and not is_in_step:
        raise Fatal(f"{type(session).__name__} holds state that a replay would lack. {remedy}")


def durable_session(conversation: AgentRun, session: Any) -> Any:
    is_left = session is None or _remedy_for(session)
    return session if is_left else _DurableSession(conversation, session)


def _remedy_for(session: object) -> str | None:
    if isinstance(session, OpenAIConversationsSession):
        return "Create the conversation in a step, and pass conversation_id= in its place."
    if hasattr(session, "run_compaction"):
        return "Pass its underlying session, and call run_compaction() in a step afterwards."
    return None


class _DurableSession:
    def __init__(self, conversation: AgentRun, session: Any) -> None:
        self._conversation = conversation
        self._session = session

    def __getattr__(self, name: str) -> Any:
        found = getattr(self._session, name)
        if name not in _METHODS:
            return found

        @functools.wraps(found)  # The SDK reads its signature.
        async def method(*args: Any, **options: Any) -> Any:
            call = functools.partial(self._call, name, *args, **options)
            return await self._conversation.call(f"session.{name}", call)

        return method

    async def _call(self, name: str, *args: Any, **options: Any) -> Any:
        if name == "add_items" and await self._has(args[0], options):
            return None
        value = await result_of(getattr(self._session, name)(*args, **options))
        conversation = self._conversation
        if name == "get_items" and not (conversation.is_new or conversation.reply):
            # Release 2 did not keep what it read, and has since added to it.
            prompts = [place for place, item in enumerate(value) if [item] == conversation.prompt]
            return value[: prompts[-1]] if prompts else value
        return value

    async def _has(self, items: list[Any], options: dict[str, Any]) -> bool:
        """Whether an earlier attempt added them, and ended before the log knew of it."""
        if self._conversation.run.attempt == 1:
            return False
        limit = len(items) if self._conversation.has_callback_steps else None
        held = await result_of(self._session.get_items(limit, **options))
        return any(held[place : place + len(items)] == items for place in range(len(held)))
