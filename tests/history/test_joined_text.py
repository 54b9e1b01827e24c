"""`run.stream_text` joins pieces, and loses or reorders none."""

import threading

import pytest
from support import PATIENCE, refused
from support.hosting import events_of

from graphfold.actors import Retry, Run, agent
from graphfold.projections import verify

TOKENS = [f'"{number}" é\n' for number in range(5_000)]


@pytest.mark.parametrize("is_async", [False, True])
def test_a_steps_tokens_arrive_whole_and_in_few_events(open_system, is_async):
    @agent
    def plain(run):
        run.step("reply", lambda: [run.stream_text(token) for token in TOKENS] and None)

    @agent
    async def awaiting(run):
        async def reply():
            for token in TOKENS:
                await run.stream_text(token)

        await run.aio.step("reply", reply)

    system = open_system([plain, awaiting])
    handle = system.start(awaiting if is_async else plain)
    pieces = [event.value for event in handle.stream()]
    assert "".join(pieces) == "".join(TOKENS)
    assert pieces[0] == TOKENS[0]
    assert len(pieces) < len(TOKENS) / 10
    verify(system.log)


def test_held_text_is_seen_while_its_step_waits(open_system):
    seen = threading.Event()

    @agent
    def talk(run):
        def reply():
            for token in "abc":
                run.stream_text(token)
            return seen.wait(PATIENCE)

        return run.step("reply", reply)

    handle, text = open_system([talk]).start(talk), ""
    for event in handle.stream():
        if (text := text + event.value) == "abc":
            seen.set()
    assert handle.result() is True


def test_text_keeps_its_place_among_other_values_and_inner_steps(open_system):
    @agent
    def talk(run):
        def say(*tokens):
            for token in tokens:
                run.stream_text(token)

        def reply():
            say("a", "b")
            run.emit(1, partial=True)
            say("c", "d")
            run.step("inner", say, "e", "f")
            say("g")

        run.step("reply", reply)
        say("h", "i")

    handle = open_system([talk]).start(talk)
    handle.result()
    assert "".join(map(str, handle.graph.streamed("talk"))) == "ab1cdefghi"


def test_a_failed_try_takes_back_its_held_text_too(open_system):
    tries = iter(["wrong", "right"])

    @agent
    def talk(run):
        def reply():
            for letter in (word := next(tries)):
                run.stream_text(letter)
            if word == "wrong":
                raise ConnectionError

        run.step("reply", reply, retry=Retry(2, delay=0))

    handle = open_system([talk]).start(talk)
    handle.result()
    assert "".join(event.value for event in events_of(handle.graph, "partial")) == "wrongright"
    assert "".join(handle.graph.streamed("talk")) == "right"


@pytest.mark.parametrize(("text", "reason"), [(7, "invalid_argument"), ("\ud800", "not_json")])
def test_what_is_no_text_is_refused(text, reason):
    with refused(reason):
        Run.fake().stream_text(text)
