"""Conversations: a turn as one grows, and many that are idle."""

import asyncio
import gc
import statistics
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from graphfold.actors import Handle, Run, System, agent, step

from ..checks import expect
from .watching import WAIT_SECONDS, spending

REPLY = "Your order left the warehouse this morning, and should be with you on Thursday. " * 2
STARTED_AT_ONCE = 1000


@step
def reply_to(text: str) -> str:
    return text.upper()


@agent
def chat(run: Run, turn: int) -> None:
    run.emit(reply_to(run.receive(type=str)))
    run.again(turn + 1)


def turns_with_again(directory: Path, early: int, late: int) -> dict[str, float]:
    """The median turn of the last fifth before `early`, and of as many before `late`."""
    figures, window = {}, max(early // 5, 1)
    with System(directory, [chat]) as system:
        handle = system.start(chat, 0)
        costs: list[float] = []
        with handle.stream() as replies:
            for turn in range(1, late + 1):
                with spending() as spent:
                    _say(handle, f"turn {turn}")
                    expect("the reply", replies.get(WAIT_SECONDS).value, f"TURN {turn}")
                    _rest(handle)
                costs = [*costs, spent.cpu][-window:]
                if turn in (early, late):
                    when = "early" if turn == early else "late"
                    figures[f"{when}_ms"] = 1000 * statistics.median(costs)
                    figures[f"{when}_mb"] = _private_megabytes()
    return figures


def pydantic_ai_turns(directory: Path, turns: int, model: str) -> dict[str, float]:
    """The median of the last five messages, with graphfold and without, taken in turn."""
    from graphfold.integrations.pydantic_ai import GraphfoldDurability

    plain, durable = _pydantic_ai_agent(model), _pydantic_ai_agent(model, GraphfoldDurability())
    answered: list[int] = []

    @agent
    async def conversation(run: Run) -> None:
        history = []
        while True:
            text = await run.aio.receive(type=str)
            history = (await durable.run(text, message_history=history)).all_messages()
            answered.append(len(history))

    history, without, within = [], [], []
    with System(directory, [conversation]) as system, asyncio.Runner() as loop:
        handle = system.start(conversation)
        _rest(handle)
        for turn in range(1, turns + 1):
            text = f"Where is order {turn}?"
            with spending() as spent:
                history = loop.run(plain.run(text, message_history=history)).all_messages()
            without.append(spent.cpu)
            with spending() as spent:
                _say(handle, text)
                _rest(handle)
            within.append(spent.cpu)
            expect("messages", (answered.pop(), len(history)), (2 * turn, 2 * turn))
    return {
        "plain_ms": 1000 * statistics.median(without[-5:]),
        "durable_ms": 1000 * statistics.median(within[-5:]),
    }


def leave_idle(directory: Path, count: int) -> dict[str, float]:
    with System(directory, [chat]) as system:
        for number in range(count):
            handle = system.start(chat, 0, id=f"chat-{number}")
            if number % STARTED_AT_ONCE == 0:
                _rest(handle)
        _until(lambda: system.stats().counts["waiting"] == count)
    return {}


def restart(directory: Path, log: str, count: int) -> dict[str, float]:
    """A host that recovers that log, and has one more conversation that shows it at work."""
    with System(log, [chat]) as system:
        with spending() as spent:
            system.recover()
            handle = system.start(chat, 0)
            _say(handle, "hello")
            with handle.stream() as replies:
                expect("the reply", replies.get(WAIT_SECONDS).value, "HELLO")
            _rest(handle)
        expect("idle conversations", system.stats().counts["waiting"] > count, True)
        threads = threading.active_count()
        return {"mb": _private_megabytes(), "threads": threads, "ms": spent.milliseconds}


def _pydantic_ai_agent(model: str, *capabilities: Any) -> Any:
    """Its model answers in this process, either as a function or behind the OpenAI client."""
    import httpx2
    import openai
    from pydantic_ai import Agent, ModelResponse, TextPart
    from pydantic_ai.models.function import FunctionModel
    from pydantic_ai.models.openai import OpenAIChatModel
    from pydantic_ai.providers.openai import OpenAIProvider

    async def respond(messages: object, info: object) -> ModelResponse:
        return ModelResponse([TextPart(REPLY)])

    if model == "function":
        return Agent(FunctionModel(respond), name="support", capabilities=capabilities)
    message = {"role": "assistant", "content": REPLY}
    body = {"id": "reply", "object": "chat.completion", "created": 1, "model": "gpt-4o"}
    body["choices"] = [{"index": 0, "finish_reason": "stop", "message": message}]
    body["usage"] = {"prompt_tokens": 10, "completion_tokens": 2, "total_tokens": 12}
    transport = httpx2.MockTransport(lambda request: httpx2.Response(200, json=body))
    http = httpx2.AsyncClient(transport=transport)
    client = openai.AsyncOpenAI(api_key="none", base_url="http://127.0.0.1", http_client=http)
    remote = OpenAIChatModel("gpt-4o", provider=OpenAIProvider(openai_client=client))
    return Agent(remote, name="support", capabilities=capabilities)


def _say(handle: Handle[Any], text: str) -> None:
    expect("the message is new", handle.post(text), True)


def _rest(handle: Handle[Any]) -> None:
    """Until its attempt has ended, so that the next message must begin another."""
    handle.graph.reconcile_and_wait(WAIT_SECONDS)
    while (state := handle.state()) == "running":
        handle.graph.reconcile_and_wait(WAIT_SECONDS)
    expect("the conversation", state, "waiting")


def _until(is_so: Callable[[], bool]) -> None:
    deadline = time.monotonic() + WAIT_SECONDS
    while not is_so():
        expect("in time", time.monotonic() < deadline, True)
        time.sleep(0.05)


def _private_megabytes() -> float:
    """Resident memory, less the log's pages, which the system may drop at any time."""
    gc.collect()
    return int(Path("/proc/self/status").read_text().split("RssAnon:")[1].split()[0]) / 1000
