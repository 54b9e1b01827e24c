import asyncio
import json
import signal
from collections import Counter

import pytest
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from opentelemetry.sdk.trace.sampling import ParentBasedTraceIdRatio, TraceIdRatioBased
from opentelemetry.trace import StatusCode
from pydantic_ai import Agent, Tool
from pydantic_ai.capabilities import Instrumentation
from pydantic_ai.models.instrumented import InstrumentationSettings
from support import PATIENCE
from support.audit import cli
from support.hosting import drive

from graphfold.actors import AsyncSystem, Retry, Skip, System, Work, connect
from graphfold.integrations.opentelemetry import instrument
from graphfold.integrations.pydantic_ai import GraphfoldDurability


@pytest.fixture
def exporter():
    return InMemorySpanExporter()


@pytest.fixture
def provider(exporter):
    provider = TracerProvider()
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    return provider


def family(spans):
    """Each span's step or name, with its parent's."""
    labels = {s.context.span_id: s.attributes.get("graphfold.step.name", s.name) for s in spans}
    return [(labels[span.context.span_id], labels.get(span.parent.span_id)) for span in spans]


KILLED_HOST = """
    import json
    from opentelemetry.sdk.trace import TracerProvider
    from opentelemetry.sdk.trace.export import SimpleSpanProcessor
    from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
    from graphfold.integrations.opentelemetry import instrument

    exporter, provider = InMemorySpanExporter(), TracerProvider()
    provider.add_span_processor(SimpleSpanProcessor(exporter))

    def die():
        print(json.dumps([
            [span.context.trace_id, span.attributes.get("graphfold.step.name", span.name)]
            for span in exporter.get_finished_spans()
        ]))
        os.kill(os.getpid(), signal.SIGKILL)

    def agent(run):
        run.step("first", str)
        if run.work_id == "b":
            run.step("second", die)

    with System(LOG, {"agent": agent}) as system:
        instrument(system, provider)
        graph = system.graph("g")
        graph.schedule_update([Work("a", "agent"), Work("b", "agent", after=["a"])])
        graph.reconcile_and_wait()
"""


def test_a_killed_graph_resumes_in_its_trace_and_a_replayed_step_has_no_span(
    start_host, open_system, provider, exporter
):
    host = start_host(KILLED_HOST)
    before = json.loads(host.line())
    assert host.wait() == -signal.SIGKILL
    assert [name for _, name in before] == ["first", "attempt agent", "first"]

    def library_call():
        provider.get_tracer("a library").start_span("request").end()

    def agent(run):
        run.step("first", library_call)
        run.step("second", library_call)

    system = open_system({"agent": agent})
    instrument(system, provider)
    drive(system.graph("g"))
    spans = exporter.get_finished_spans()
    assert family(spans) == [
        ("request", "second"),
        ("second", "attempt agent"),
        ("attempt agent", None),
    ]
    assert len({trace for trace, _ in before} | {span.context.trace_id for span in spans}) == 1


def test_each_graph_of_each_log_has_its_own_trace(tmp_path, provider, exporter):
    for name in ("one", "two"):
        with System(tmp_path / name, {"agent": lambda run: None}) as system:
            instrument(system, provider)
            for graph_id in ("g", "h"):
                drive(system.graph(graph_id), Work("a", "agent"), Work("b", "agent"))
    traces = [span.context.trace_id for span in exporter.get_finished_spans()]
    assert (len(traces), len(set(traces))) == (8, 4)


@pytest.mark.parametrize("sampler", [ParentBasedTraceIdRatio, TraceIdRatioBased])
@pytest.mark.parametrize(("ratio", "kept"), [(0, [0]), (0.5, range(1, 40)), (1, [40])])
def test_a_ratio_keeps_that_share_of_graphs_each_of_them_whole(
    open_system, exporter, sampler, ratio, kept
):
    provider = TracerProvider(sampler(ratio))
    provider.add_span_processor(SimpleSpanProcessor(exporter))

    def library_call():
        provider.get_tracer("a library").start_span("request").end()

    system = open_system({"agent": lambda run: run.step("call", library_call)})
    instrument(system, provider)
    for number in range(40):
        drive(system.graph(f"g{number}"), Work("a", "agent"), Work("b", "agent"))
    traces = Counter(span.context.trace_id for span in exporter.get_finished_spans())
    assert len(traces) in kept and set(traces.values()) <= {6}


def test_the_sampler_of_a_global_provider_that_is_set_later_counts(start_host):
    host = start_host("""
        from opentelemetry import trace
        from opentelemetry.sdk.trace import TracerProvider, sampling
        from graphfold.integrations.opentelemetry import instrument

        with System(LOG, {"a": lambda run: trace.get_current_span().is_recording()}) as system:
            instrument(system)
            trace.set_tracer_provider(TracerProvider(sampling.ParentBasedTraceIdRatio(0)))
            system.graph("g").schedule_update([Work("a", "a")])
            system.graph("g").reconcile_and_wait()
            print(system.graph("g").output("a"))
    """)
    assert host.output() == "False\n"


def test_an_attempt_links_to_the_span_that_submitted_its_work(
    open_system, log_path, provider, exporter
):
    tracer, submitters = provider.get_tracer("a web server"), {}
    with connect(log_path) as client:
        graph = client.graph("g")
        for work in (Work("a", "split"), Work("b", "split", each="a")):
            for _ in range(2):  # The repeat is a duplicate, in whichever trace.
                with tracer.start_as_current_span("request") as span:
                    if graph.schedule_update([work], key=work.work_id).created:
                        submitters[work.work_id] = [span.context[:2]]
        graph.schedule_update([Work("c", "split")])
    exporter.clear()

    system = open_system({"split": lambda run: run.emit(1, key="k") and None})
    instrument(system, provider)
    drive(system.graph("g"))

    assert system.graph("g").summary().revision == 3
    assert {
        span.attributes["graphfold.work.id"]: [link.context[:2] for link in span.links]
        for span in exporter.get_finished_spans()
    } == {"a": submitters["a"], "b/k": submitters["b"], "c": []}


def test_a_graph_that_an_agent_begins_links_to_its_attempt(
    open_system, log_path, provider, exporter
):
    def begin(run):
        system.graph("inner").schedule_update([Work("b", "rest")])

    system = open_system({"begin": begin, "rest": lambda run: None})
    instrument(system, provider)
    drive(system.graph("outer"), Work("a", "begin"))
    drive(system.graph("inner"))
    spans = {span.name: span for span in exporter.get_finished_spans()}
    assert spans["attempt rest"].links[0].context[:2] == spans["attempt begin"].context[:2]
    assert "work a of graph outer" in cli("why", log_path, "-g", "inner", "b").stdout


def test_a_failure_from_the_log_has_the_type_of_the_original(open_system, provider, exporter):
    def agent(run):
        try:
            run.step("parse", json.loads, "{")
        except ValueError:
            run.wait("give up")
            raise

    system = open_system({"agent": agent})
    instrument(system, provider)
    graph = system.graph("g")
    drive(graph, Work("a", "agent"))
    graph.send("a", "give up")
    drive(graph)
    kind = "json.decoder.JSONDecodeError"
    types = [span.attributes.get("error.type") for span in exporter.get_finished_spans()]
    assert types == [kind, None, kind]


def test_a_step_that_was_given_up_is_no_error(open_system, provider, exporter):
    async def agent(run):
        has_begun = asyncio.Event()

        async def slow():
            has_begun.set()
            await asyncio.sleep(PATIENCE)

        task = asyncio.create_task(run.aio.step("slow", slow))
        await has_begun.wait()
        task.cancel()
        await asyncio.wait([task])

    system = open_system({"agent": agent})
    instrument(system, provider)
    drive(system.graph("g"), Work("a", "agent"))
    outcomes = [span.attributes["graphfold.outcome"] for span in exporter.get_finished_spans()]
    assert outcomes == ["interrupted", "completed"]


def test_a_plain_step_of_an_async_agent_holds_its_spans(open_system, provider, exporter):
    async def agent(run):
        await run.aio.step("x", lambda: provider.get_tracer("a library").start_span("in x").end())

    system = open_system({"agent": agent})
    instrument(system, provider)
    drive(system.graph("g"), Work("a", "agent"))
    assert family(exporter.get_finished_spans())[:2] == [("in x", "x"), ("x", "attempt agent")]


def test_async_steps_side_by_side_each_hold_their_own_spans(log_path, provider, exporter):
    async def main():
        together = asyncio.Barrier(2)

        async def call(name):
            with provider.get_tracer("a library").start_as_current_span(f"in {name}"):
                await together.wait()

        async def agent(run):
            await asyncio.gather(*(run.aio.step(name, call, name) for name in "xy"))

        async with AsyncSystem(log_path, {"agent": agent}) as system:
            instrument(system, provider)
            await system.graph("g").schedule_update([Work("a", "agent")])
            await system.graph("g").reconcile_and_wait(PATIENCE)

    asyncio.run(main())
    assert dict(family(exporter.get_finished_spans())) == {
        "in x": "x",
        "in y": "y",
        "x": "attempt agent",
        "y": "attempt agent",
        "attempt agent": None,
    }


@pytest.mark.parametrize("capture_errors", [False, True])
def test_only_a_failure_is_an_error_and_its_message_is_left_out(
    open_system, provider, exporter, capture_errors
):
    def check(run):
        if run.attempt == 1:
            raise json.JSONDecodeError("private", "", 0)
        return "private"

    def agent(run):
        run.step("check", check, run)
        run.wait("go on", ask="private")
        raise Skip("private")

    system = open_system({"agent": agent})
    instrument(system, provider, capture_errors=capture_errors)
    graph = system.graph("g")
    drive(graph, Work("a", "agent", "private", args="private", retry=Retry(2, delay=0)))
    graph.send("a", "go on", "private")
    drive(graph)
    spans = exporter.get_finished_spans()
    failed = ("failed", StatusCode.ERROR, "json.decoder.JSONDecodeError")
    others = [(outcome, StatusCode.UNSET, None) for outcome in ("completed", "waiting", "skipped")]
    assert [
        (s.attributes["graphfold.outcome"], s.status.status_code, s.attributes.get("error.type"))
        for s in spans
    ] == [failed, failed, *others]
    assert any("private" in span.to_json() for span in spans) == capture_errors


def test_a_replay_repeats_none_of_pydantic_ais_spans(open_system, provider, exporter, chat):
    def pay() -> str:
        return "paid"

    chat.play([("pay", {})], "done")
    tracing = Instrumentation(InstrumentationSettings(tracer_provider=provider))
    agent = Agent(
        "openai-chat:mock",
        name="support",
        tools=[Tool(pay, requires_approval=True)],
        capabilities=[tracing, GraphfoldDurability()],
    )

    async def support(run):
        return (await agent.run("go")).output

    system = open_system({"agent": support})
    instrument(system, provider)
    graph = system.graph("g")
    drive(graph, Work("a", "agent"))
    graph.send("a", graph.questions()[0].name, True)
    drive(graph)
    spans = exporter.get_finished_spans()
    names = [span.name for span in spans]
    # Two requests and the tool, and the step around them before and after the approval.
    assert (names.count("chat mock"), names.count("step agent")) == (2, 3 + 2)
    assert all(span.status.is_ok for span in spans if span.name == "step agent")
    assert len({span.context.trace_id for span in spans}) == 1
