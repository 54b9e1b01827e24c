"""In either library, a later attempt sees what the first did, and repeats none of it."""

import asyncio
import logging
import threading
from dataclasses import dataclass, field

import pytest
from support import PATIENCE
from support.agent_libraries import OpenAiAgents, PydanticAi, answer_all, note
from support.chat_server import tool_results, turn_of
from support.hosting import drive, reasons

from graphfold.actors import Cancelled, Retry, Work, current_run


@pytest.fixture(params=[PydanticAi(), OpenAiAgents()], ids=lambda each: type(each).__name__)
def library(request, chat):
    return request.param


def escapes(tool):
    """The OpenAI SDK would tell the model of its error."""
    tool.options = {"failure_error_function": None}
    return tool


@dataclass
class Account:
    name: str
    balance: int = 0


@dataclass
class Bank:
    accounts: list = field(default_factory=lambda: [Account("checking"), Account("savings")])
    chosen: Account | None = None
    notes: list = field(default_factory=list)
    lock: object = field(default_factory=threading.Lock)


@pytest.mark.parametrize("is_in_a_step", [True, False])
def test_runs_with_one_prompt_keep_their_own_replies(library, chat, start, is_in_a_step):
    def look_up(context: library.Context[str]) -> str:
        return library.state(context)

    chat.reply = lambda request: "".join(tool_results(request)) or [("look_up", {})]
    agent, drafts = library.agent(look_up), []

    async def function(run):
        first, began = "bob" if run.attempt == 1 else "alice", asyncio.Event()

        async def fetch(name):
            if name != first:
                await began.wait()
                await asyncio.sleep(0.05)
            began.set()
            return name

        async def write(name):
            record = await (run.aio.step(name, fetch, name) if is_in_a_step else fetch(name))
            return await library.ask(agent, "Write the letter.", record)

        drafts.append(await asyncio.gather(write("alice"), write("bob")))
        await run.aio.wait("send")

    answer_all(start(function), True)
    assert (drafts, len(chat.requests)) == ([["alice", "bob"]] * 2, 4)


def test_state_that_differs_by_attempt_changes_no_path(library, chat, start):
    chat.play([("note", {})], "done")
    agent = library.agent(gated=[note])
    graph = start(lambda run: library.ask(agent, "go", {"request": run.attempt}))
    answer_all(graph, True)
    assert (graph.output("w"), len(chat.requests)) == ("done", 2)


def test_a_caught_model_error_is_caught_again(library, chat, start):
    replies, refunds = [500, [("refund", {})], "done"], []
    chat.reply = lambda request: replies.pop(0)

    def refund() -> None:
        refunds.append(50)

    agent = library.agent(refund)

    async def function(run):
        try:
            return await library.ask(agent, "go")
        except library.ModelError as error:
            outcome = [error.status_code, await library.ask(agent, "go")]
        await run.aio.wait("close")
        return outcome

    graph = start(function)
    answer_all(graph, True)
    assert (graph.output("w"), refunds, len(chat.requests)) == ([500, "done"], [50], 3)


def test_a_caught_tool_error_is_caught_again_with_the_tools_changes(library, chat, start):
    caught = []

    @escapes
    def look_up(context: library.Context[Bank]) -> str:
        library.state(context).notes.append("tried")
        raise ConnectionError("down")

    chat.play([("look_up", {})])
    agent = library.agent(look_up)

    async def function(run):
        try:
            await library.ask(agent, "go", bank := Bank())
        except Exception as error:  # The OpenAI SDK raises its own from it.
            causes = error, error.__cause__
            caught.append((any(isinstance(each, ConnectionError) for each in causes), bank.notes))
        await run.aio.wait("close")

    answer_all(start(function), True)
    assert (caught, len(chat.requests)) == ([(True, ["tried"])] * 2, 1)


def test_each_call_of_a_tool_has_its_own_inner_step(library, chat, start):
    paid = []

    def pay(amount: int) -> None:
        current_run().step("pay", paid.append, amount, replay="confirm")

    chat.play([("pay", {"amount": 10})], [("pay", {"amount": 20})], "done")
    agent = library.agent(gated=[pay])
    graph = start(lambda run: library.ask(agent, "go"))
    answer_all(graph, True)
    answer_all(graph, True)
    assert (graph.output("w"), paid) == ("done", [10, 20])


def test_a_payment_in_doubt_waits_for_a_person_and_not_for_the_model(library, chat, start):
    def charge():
        raise TimeoutError

    def pay() -> None:
        current_run().step("charge", charge, replay="confirm")

    chat.play([("pay", {})], [("pay", {})], "done")
    agent = library.agent(pay)
    graph = start(lambda run: library.ask(agent, "go"))
    assert (reasons(drive(graph)), len(chat.requests)) == ({"w": "replay_confirm_required"}, 1)


@pytest.mark.parametrize("how", ["ask", "ask_sync"])
@pytest.mark.parametrize("has_a_step", [False, True])
def test_a_plain_tool_that_outlasts_a_pause_pays_once(library, chat, open_system, how, has_a_step):
    began, paused, paid = threading.Event(), threading.Event(), []

    def effect():
        paid.append(50)
        return "paid"

    def pay() -> str:
        began.set()
        assert paused.wait(PATIENCE)
        return current_run().step("pay", effect) if has_a_step else effect()

    chat.play([("pay", {})], "done")
    agent = library.agent(pay)
    graph = open_system({"agent": lambda run: getattr(library, how)(agent, "go")}).graph("g")
    graph.schedule_update([Work("w", "agent")])
    assert began.wait(PATIENCE)
    # The stop returns only once the attempt has ended.
    threading.Timer(0.3, paused.set).start()
    graph.stop()
    assert paused.wait(PATIENCE)
    graph.wake()
    drive(graph)
    assert (graph.output("w"), paid, tool_results(chat.requests[-1])) == ("done", [50], ["paid"])


def test_a_timeout_around_a_plain_tool_runs_out_again(library, chat, start):
    released, paid = threading.Event(), []

    async def function(run):
        loop = asyncio.get_running_loop()

        def pay() -> None:
            loop.call_soon_threadsafe(limit.reschedule, 0)
            threading.Timer(0.2, released.set).start()
            assert released.wait(PATIENCE)
            paid.append(50)

        try:
            async with asyncio.timeout(0.5 if paid else None) as limit:
                return await library.ask(library.agent(pay), "go")
        except TimeoutError:
            await run.aio.wait("close")
            return "late"

    chat.play([("pay", {})], "done")
    graph = start(function)
    answer_all(graph, True)
    assert (graph.output("w"), paid, len(chat.requests)) == ("late", [50], 1)


def test_a_plain_tool_beside_one_that_fails_is_not_repeated(library, chat, start):
    began, failed, paid = threading.Event(), threading.Event(), []

    def pay() -> None:
        began.set()
        assert failed.wait(PATIENCE)
        paid.append(50)

    @escapes
    def look_up() -> None:
        assert began.wait(PATIENCE)
        if current_run().attempt == 1:
            threading.Timer(0.3, failed.set).start()
            raise ConnectionError

    chat.play([("pay", {}), ("look_up", {})], "done")
    agent = library.agent(pay, look_up)
    graph = start(lambda run: library.ask(agent, "go"), retry=Retry(2, delay=0))
    assert (graph.output("w"), paid) == ("done", [50])


@pytest.mark.parametrize("how", ["ask", "read"])
def test_a_retry_asks_again_for_an_unusable_reply_and_repeats_no_tool(library, chat, start, how):
    replies, calls = [[("pay", {})], "{many", "{lots", '{"count":7}'], []
    chat.reply = lambda request: replies.pop(0)

    def pay() -> None:
        calls.append("pay")

    agent = library.typed(pay)

    async def function(run):
        count = (await getattr(library, how)(agent, "go")).count
        await run.aio.wait("close")
        return count

    graph = start(function, retry=Retry(3, delay=0))
    answer_all(graph, True)
    assert (graph.output("w"), calls) == (7, ["pay"])
    assert [turn_of(request) for request in chat.requests] == [0, 1, 1, 1]


def test_asking_again_ends_and_a_person_can_start_it_anew(library, chat, start):
    chat.play("{many")
    agent = library.typed()
    graph = start(lambda run: library.ask(agent, "go"), retry=Retry(2, delay=0))
    assert (graph.work("w").state, len(chat.requests)) == ("failed", 4)
    chat.play('{"count":7}')
    graph.retry("w")
    drive(graph)
    assert (graph.output("w"), len(chat.requests)) == ({"count": 7}, 5)


def test_an_unusable_reply_that_was_caught_is_caught_again(library, chat, start):
    chat.play("{many")
    agent = library.typed()

    async def function(run):
        try:
            return await library.ask(agent, "go")
        except library.Unusable:
            await run.aio.wait("guess")
        if run.attempt == 2:
            raise ConnectionError
        return "guessed"

    graph = start(function, retry=Retry(2, delay=0))
    answer_all(graph, True)
    assert (graph.output("w"), len(chat.requests)) == ("guessed", 1)


def test_what_tools_put_in_their_state_is_there_after_a_restart(library, chat, open_system):
    together = threading.Barrier(2, timeout=PATIENCE)

    def choose(context: library.Context[Bank]) -> None:
        bank = library.state(context)
        bank.chosen = bank.accounts[1]

    def add(context: library.Context[Bank], name: str) -> None:
        together.wait()
        library.state(context).accounts.append(Account(name))

    def pay(context: library.Context[Bank]) -> None:
        library.state(context).chosen.balance -= 50

    adding = [("add", {"name": "new"})] * 2
    chat.play([("choose", {})], adding, [("pay", {})], "done")
    agent = library.agent(choose, add, gated=[pay])

    async def function(run):
        await library.ask(agent, "go", bank := Bank())
        return [[each.name, each.balance] for each in bank.accounts]

    drive(open_system({"agent": function}).graph("g"), Work("w", "agent"))
    graph = open_system({"agent": function}).graph("g")
    answer_all(graph, True)
    assert graph.output("w") == [["checking", 0], ["savings", -50], ["new", 0], ["new", 0]]


def test_a_replay_does_not_take_back_what_others_added_to_shared_state(library, chat, start):
    shared = []

    def add(context: library.Context[Bank]) -> None:
        library.state(context).notes.append("ours")

    chat.play([("add", {})], [("note", {})], "done")
    agent = library.agent(add, gated=[note])
    graph = start(lambda run: library.ask(agent, "go", Bank(notes=shared)))
    shared.append("theirs")
    answer_all(graph, True)
    assert (graph.output("w"), shared) == ("done", ["ours", "theirs"])


def test_state_that_cannot_be_restored_is_refused_before_the_next_call(library, chat, start):
    def connect(context: library.Context[Bank]) -> None:
        library.state(context).lock = threading.Lock()

    chat.play([("connect", {})], "done")
    agent = library.agent(connect)
    graph = start(lambda run: library.ask(agent, "go", Bank()), retry=Retry(2, delay=0))
    assert "left a lock in 'lock'" in str(graph.work("w").error)
    assert (len(chat.requests), graph.work("w").attempts) == (1, 1)


def test_an_approval_inside_a_tools_step_is_refused(library, chat, start):
    inner = library.agent(gated=[note], name="clerk")

    async def consult() -> str:
        return await library.ask(inner, "inner")

    chat.reply = lambda r: [("note" if r["messages"][0]["content"] == "inner" else "consult", {})]
    agent = library.agent(consult)
    graph = start(lambda run: library.ask(agent, "outer"))
    assert "Run that agent outside any step" in str(graph.work("w").error)
    assert len(chat.requests) == 2


def test_a_known_price_is_spent(library, start):
    agent = library.agent(model="gpt-4o")
    graph = start(lambda run: library.ask(agent, "go"))
    assert graph.usage()["usd"] == pytest.approx(10 * 2.5e-6 + 2 * 10e-6)


def test_a_model_with_no_price_is_told_of_once(library, start, caplog):
    agent = library.agent(note, model=(name := f"unpriced-{type(library).__name__}"))

    async def function(run):
        return [await library.ask(agent, "go") for _ in range(2)]

    with caplog.at_level(logging.WARNING, "graphfold"):
        start(function)
    assert caplog.text.count(f"No price is known for the model {name!r}, so a budget in usd") == 1


@pytest.mark.parametrize("at", ["a model call", "two approvals"])
def test_a_cancellation_reaches_the_agents_clean_up(library, chat, open_system, at):
    done = []

    def hold() -> None:
        done.append("hold")
        if at != "two approvals":
            system.handle("trip").cancel()

    chat.play([("hold", {})], [("note", {})] * 2, "done")
    helper = library.agent(hold, gated=[note])

    async def trip(run):
        try:
            await library.ask(helper, "go")
        except Cancelled:
            await run.aio.wait("sure")
            await run.aio.step("free", done.append, "free")
            raise

    system = open_system({"trip": trip})
    handle = system.start("trip", id="trip")
    drive(handle.graph)
    if at == "two approvals":
        handle.cancel()
    handle.send("sure")
    drive(handle.graph)
    assert (handle.state(), done) == ("cancelled", ["hold", "free"])
    assert (len(chat.requests), handle.questions()) == (2 if at == "two approvals" else 1, [])
