"""A web app in which an agent drafts a message, a person approves it, and another agent sends it.

    python examples/approvals_app.py --port 8000
    uvicorn --app-dir examples approvals_app:app --workers 3 --timeout-graceful-shutdown 5

    curl -X PUT localhost:8000/messages/launch --json '{"topic": "the launch", "audience": null}'
    curl localhost:8000/questions
    curl localhost:8000/messages/launch/answers/audience --json '{"by": "ann", "value": "team"}'
    curl localhost:8000/messages/launch/draft
    curl localhost:8000/approvals
    curl -N localhost:8000/messages/launch/events
    curl localhost:8000/messages/launch/approve --json '{"by": "reviewer"}'

Every worker serves every route, and one of them runs the agents. Kill any or all of them at any
point. Under uvicorn, APPROVALS_STATE and APPROVALS_OUTBOX name its folders. It has no login, so it
listens on loopback only; a real app takes `by` from its own authentication.
"""

import argparse
import asyncio
import logging
import os
import socket
import sys
import uuid
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from pathlib import Path
from typing import Annotated, Any
from weakref import WeakSet

import msgspec
import uvicorn
from fastapi import APIRouter, Depends, FastAPI, Header, Request
from fastapi.responses import JSONResponse, StreamingResponse
from pydantic import BaseModel

from graphfold.actors import AsyncGraph, AsyncSystem, Run, Work
from graphfold.eventlog import GraphError

STATUS_BY_REASON = {
    "work_not_found": 404,
    "answer_conflict": 409,
    "approval_not_requested": 409,
    "schedule_update_conflict": 409,
    "work_ended": 409,
    "invalid_argument": 422,
    "invalid_id": 422,
    "invalid_reason": 422,
    "not_json": 422,
    "value_too_large": 413,
}

logger = logging.getLogger("uvicorn.error")
routes = APIRouter()


class Message(BaseModel):
    topic: str
    # With none, the agent asks.
    audience: str | None = "all"


class Decision(BaseModel):
    by: str
    reason: str = ""


class Answer(Decision):
    value: str


class Completion(BaseModel):
    id: str
    text: str


async def ask_model(run_id: str, topic: str) -> Completion:
    """Fills in a template, where a real app would pay for a model's call."""
    completion = Completion(id=uuid.uuid4().hex, text=f"here is the news about {topic}.")
    logger.info("model call %s for run %s", completion.id, run_id)
    await asyncio.sleep(0.02)
    return completion


async def draft(run: Run) -> str:
    # After a wait or a kill the agent starts from the top, and this comes back from the log.
    body = await run.aio.step("body", ask_model, run.run_id, run.instruction, type=Completion)
    audience = run.args["audience"] or await run.aio.wait("audience", ask="Who is it for?")
    words = f"Dear {audience}, {body.text}".split()
    for word in words:
        await run.emit(word, partial=True)
        await asyncio.sleep(0.02)
    return " ".join(words)


def create_app(state: Path, outbox: Path) -> FastAPI:
    def send(run: Run) -> str:
        # The key outlasts a crash and a retry, so neither sends a second copy.
        path = outbox / f"{run.idempotency_key}.txt"
        outbox.mkdir(parents=True, exist_ok=True)
        path.write_text(run.inputs["draft"], encoding="utf-8")
        return path.name

    @asynccontextmanager
    async def lifespan(app: FastAPI) -> AsyncIterator[dict[str, Any]]:
        async with AsyncSystem(state, {"draft": draft, "send": send}, shared=True) as system:
            await system.recover()
            yield {"system": system}

    app = FastAPI(lifespan=lifespan)
    app.state.subscriptions = WeakSet()
    app.include_router(routes)

    @app.exception_handler(GraphError)
    async def refuse(request: Request, error: GraphError) -> JSONResponse:
        body = {"reason": error.reason, "detail": str(error)}
        return JSONResponse(body, STATUS_BY_REASON.get(error.reason, 500))

    return app


async def graph_named(name: str, request: Request) -> AsyncGraph:
    return request.state.system.graph(name)


MessageGraph = Annotated[AsyncGraph, Depends(graph_named)]


@routes.put("/messages/{name}", status_code=202)
async def create(graph: MessageGraph, message: Message) -> dict[str, bool]:
    work = [
        Work("draft", "draft", message.topic, {"audience": message.audience}, timeout=60),
        Work("send", "send", after=["draft"], approval=True),
    ]
    # With a key, a repeated request adds nothing and another topic is a conflict.
    update = await graph.schedule_update(add_work=work, key="create")
    return {"created": update.created}


@routes.get("/messages/{name}")
async def states(graph: MessageGraph) -> dict[str, str]:
    return {work_id: (await graph.work(work_id)).state for work_id in ("draft", "send")}


@routes.get("/messages/{name}/draft")
async def draft_so_far(graph: MessageGraph) -> str:
    """Without the words of an attempt that was cut short, which the event stream retracts."""
    return " ".join(await graph.streamed("draft"))


@routes.get("/approvals")
async def inbox(request: Request) -> list[dict[str, str]]:
    system: AsyncSystem = request.state.system
    return [
        {"name": name, "draft": await system.graph(name).output("draft")}
        for name in await system.graph_ids(waiting="approval_required")
    ]


@routes.get("/questions")
async def questions(request: Request) -> list[dict[str, str]]:
    system: AsyncSystem = request.state.system
    return [
        {"name": name, "question": question.name, "ask": question.ask}
        for name in await system.graph_ids(waiting="answer_required")
        for question in await system.graph(name).questions()
    ]


@routes.post("/messages/{name}/answers/{question}", status_code=204)
async def answer(graph: MessageGraph, question: str, answer: Answer) -> None:
    await graph.send("draft", question, answer.value, by=answer.by, reason=answer.reason)


@routes.post("/messages/{name}/approve", status_code=204)
async def approve(graph: MessageGraph, decision: Decision) -> None:
    await graph.approve("send", by=decision.by, reason=decision.reason)


@routes.post("/messages/{name}/reject", status_code=204)
async def reject(graph: MessageGraph, decision: Decision) -> None:
    await graph.reject("send", by=decision.by, reason=decision.reason)


@routes.get("/messages/{name}/events")
async def events(
    request: Request, graph: MessageGraph, last_event_id: Annotated[int, Header()] = 0
) -> StreamingResponse:
    """Server-sent events. Each id is a log position, so a client resumes even after a restart."""
    await graph.work("draft")  # An unknown name is a 404, not a stream that stays empty.
    subscription = graph.subscribe(after=last_event_id)
    request.app.state.subscriptions.add(subscription)

    async def stream() -> AsyncIterator[bytes]:
        async with subscription:
            async for event in subscription:
                yield b"id: %d\ndata: %b\n\n" % (event.position, msgspec.json.encode(event))

    return StreamingResponse(stream(), media_type="text/event-stream")


@routes.get("/worker")
async def worker(request: Request) -> dict[str, int | bool]:
    return {"pid": os.getpid(), "is_leader": request.state.system.is_leader}


STATE = Path(os.environ.get("APPROVALS_STATE", "approvals-state"))
OUTBOX = Path(os.environ.get("APPROVALS_OUTBOX", "outbox"))
app = create_app(STATE, OUTBOX)


class Server(uvicorn.Server):
    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        # Uvicorn waits for open responses, and an event stream never ends by itself.
        for subscription in self.config.app.state.subscriptions:
            subscription.close()
        await super().shutdown(sockets)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--port", type=int, default=8000, help="0 takes any free port")
    parser.add_argument("--state", type=Path, default=STATE, help="the log's folder")
    parser.add_argument("--outbox", type=Path, default=OUTBOX, help="where sent messages go")
    options = parser.parse_args()
    app = create_app(options.state, options.outbox)
    server = Server(uvicorn.Config(app, "127.0.0.1", options.port, timeout_graceful_shutdown=5))
    with suppress(KeyboardInterrupt):
        server.run()
    sys.exit(0 if server.started else 1)


if __name__ == "__main__":
    main()
