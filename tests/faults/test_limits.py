"""Each documented limit, at its edge and one step past it."""

import math
from contextlib import contextmanager

import pytest
from faults.history import stored_events
from support import PATIENCE, refused
from support.hosting import drive

from graphfold.actors import Finish, Retry, Stop, Work
from graphfold.eventlog import GraphError
from graphfold.projections import replay
from graphfold.projections.state.checks import journal as journal_checks

MIB_16 = 16 * 1024 * 1024


@pytest.fixture
def outputs():
    """What the agent "give" returns, by work id."""
    return {}


@pytest.fixture
def system(open_system, outputs):
    return open_system({"give": lambda run: outputs.get(run.work_id)})


@pytest.fixture
def graph(system):
    return system.graph("g")


@pytest.fixture
def refusal(system):
    @contextmanager
    def expect(reason, *named):
        head = system.log.head
        with refused(reason, *named):
            yield
        assert system.log.head == head, "a refusal wrote something"

    return expect


def nested(depth, wrap=lambda inner: [inner]):
    value = 0
    for _ in range(depth):
        value = wrap(value)
    return value


def holding_itself():
    value = []
    value.append(value)
    return value


LONGEST_IDS = ["x", "x" * 256, "界" * 256, "😀" * 256, " ../\\:*<b>\u202e"]
BAD_IDS = ["", "x" * 257, "😀" * 257, "a\0b", "a\nb", "\x1b[2J", "\x7f", "\x85", "\ud800", 7, b"a"]


@pytest.mark.parametrize("name", LONGEST_IDS, ids=lambda name: ascii(name[:2]) + str(len(name)))
def test_an_id_of_up_to_256_characters_of_any_script_works_everywhere(open_system, name):
    def agent(run):
        run.emit("item", key=name)
        return run.work_id

    graph = open_system({name: agent}, version=name).graph(name)
    group = name[:-1] + "g"
    work = [Work(name, agent=name), Work(group, agent=name, each=name)]
    graph.schedule_update(add_work=work, key=name, by=name)
    assert graph.reconcile_and_wait().status == "reconciled"
    system = open_system({name: agent})
    graph = system.graph(name)
    assert system.graph_ids() == [name]
    assert graph.output(name) == name
    assert graph.work(graph.output(group)[name]).state == "completed"
    assert replay(system.log, name) == graph.view()


@pytest.mark.parametrize("name", BAD_IDS, ids=lambda name: ascii(name)[:12])
def test_other_ids_are_refused(system, graph, refusal, name):
    for call in (
        lambda: system.graph(name),
        lambda: graph.schedule_update(add_work=[Work(name, agent="give")]),
        lambda: graph.schedule_update(add_work=[Work("a", agent=name)]),
        lambda: graph.schedule_update(add_work=[Work("a", agent="give")], key=name),
        lambda: graph.stop(by=name),
    ):
        with refusal("invalid_id", "256"):
            call()


GIVE_A_REASON = {
    "update": lambda graph, text: graph.schedule_update([Work("b", "give")], reason=text),
    "stop": lambda graph, text: graph.schedule_update(stop=[Stop("a", text)]),
    "finish": lambda graph, text: graph.schedule_update(finish=Finish([], text)),
    "pause": lambda graph, text: graph.stop(reason=text),
    "approve": lambda graph, text: graph.approve("a", reason=text),
    "reject": lambda graph, text: graph.reject("a", reason=text),
}


@pytest.mark.parametrize("where", GIVE_A_REASON)
def test_a_reason_takes_4000_characters(system, graph, refusal, where):
    graph.schedule_update(add_work=[Work("a", "give", approval=True)])
    graph.reconcile_and_wait()
    for text in ("😀" * 4001, "\udc00"):
        with refusal("invalid_reason", "4,000"):
            GIVE_A_REASON[where](graph, text)
    GIVE_A_REASON[where](graph, "😀" * 4000)
    assert any("😀" * 4000 in str(event.value) for event in stored_events(system.log.path))


FITTING = {
    "16 MiB of text": lambda: "x" * MIB_16,
    "16 MiB of wide text": lambda: "😀" * (MIB_16 // 4),
    "16 MiB of JSON": lambda: ["x" * (MIB_16 - 4)],
    "128 lists deep": lambda: nested(128),
    "128 dicts deep": lambda: nested(128, lambda inner: {"k": inner}),
    "huge integers": lambda: [2**53 + 1, 2**64, -(2**63) - 1, 10**400, -(10**4000)],
    "extreme floats": lambda: [1.7976931348623157e308, 5e-324, -0.0, 1.0, 1e21],
    "odd characters": lambda: {"": "\0\x1b\u2028\uffff\U0010ffff"},
}
UNFIT = {
    "16 MiB and a byte of text": (lambda: "x" * (MIB_16 + 1), "value_too_large"),
    "16 MiB and a byte of wide text": (lambda: "😀" * (MIB_16 // 4) + "x", "value_too_large"),
    "16 MiB and a byte of JSON": (lambda: ["x" * (MIB_16 - 3)], "value_too_large"),
    "2^100 values built from shared parts": (
        lambda: nested(100, lambda inner: [inner, inner, "x" * 1000]),
        "value_too_large",
    ),
    "129 lists deep": (lambda: nested(129), "value_too_deep"),
    "129 dicts deep": (lambda: nested(129, lambda inner: {"k": inner}), "value_too_deep"),
    "5,000 deep": (lambda: nested(5000), "value_too_deep"),
    "a cycle": (holding_itself, "value_too_deep"),
    "a lone surrogate": (lambda: ["a\ud800"], "not_json"),
    "a lone surrogate in a key": (lambda: {"\udfff": 1}, "not_json"),
    "NaN": (lambda: {"score": math.nan}, "not_json"),
    "infinity": (lambda: [-math.inf], "not_json"),
    "an integer that Python cannot read back": (lambda: 10**5000, "not_json"),
}


@pytest.mark.parametrize("case", FITTING)
def test_a_value_at_the_limit_comes_back_unchanged(open_system, case):
    value = FITTING[case]()
    agents = {"echo": lambda run: run.args, "pass": lambda run: run.inputs["a"]}
    graph = open_system(agents).graph("g")
    graph.schedule_update(add_work=[Work("a", "echo", args=value), Work("b", "pass", after=["a"])])
    assert graph.reconcile_and_wait().status == "reconciled"
    # By repr, which tells 1.0 from 1 and -0.0 from 0.0. As a bool, or a failure would print it all.
    is_same = repr(open_system(agents).graph("g").output("b")) == repr(value)
    assert is_same


@pytest.mark.parametrize("case", UNFIT)
def test_args_past_the_limit_are_refused(graph, refusal, case):
    make, reason = UNFIT[case]
    with refusal(reason, "'bad'", "args"):
        graph.schedule_update(add_work=[Work("good", "give"), Work("bad", "give", args=make())])


@pytest.mark.parametrize("case", UNFIT)
def test_an_output_past_the_limit_fails_that_work_alone(system, graph, outputs, case):
    outputs.update(bad=UNFIT[case][0](), good="kept")
    graph.schedule_update(add_work=[Work("bad", "give", retry=Retry(3, 0)), Work("good", "give")])
    result = graph.reconcile_and_wait(PATIENCE)
    assert (result.status, list(result.failures)) == ("failed", ["bad"])
    assert "the output of 'bad'" in result.failures["bad"]
    assert graph.output("good") == "kept"
    assert replay(system.log, "g") == graph.view()


@pytest.mark.parametrize("method", ["emit", "note"])
def test_an_agent_hears_at_once_of_a_value_past_the_limit(open_system, method):
    def agent(run):
        for make, reason in UNFIT.values():
            with refused(reason, "'a'"):
                getattr(run, method)(make())

    graph = open_system({"agent": agent}).graph("g")
    graph.schedule_update(add_work=[Work("a", "agent")])
    assert graph.reconcile_and_wait().failures == {}
    assert (len(graph.view().records), graph.work("a").notes) == (1, [])


def test_an_instruction_takes_16_mib(open_system):
    system = open_system({"measure": lambda run: [len(run.instruction), len(run.prompt) > MIB_16]})
    graph = system.graph("g")
    for text, reason in [("x" * (MIB_16 + 1), "value_too_large"), ("\ud800", "not_json")]:
        with refused(reason, "'a'", "instruction"):
            graph.schedule_update(add_work=[Work("a", "measure", text)])
    assert system.log.position == 0
    graph.schedule_update(add_work=[Work("a", "measure", "x" * MIB_16)])
    graph.reconcile_and_wait()
    assert graph.output("a") == [MIB_16, True]


def test_an_update_takes_100_000_items_and_an_item_as_many_inputs(system, graph, refusal):
    names = [f"w{number}" for number in range(100_001)]
    work = [Work(name, "give") for name in names]
    graph.stop()
    with refusal("update_too_large", "100,000"):
        graph.schedule_update(add_work=work)
    graph.schedule_update(add_work=work[:-1])
    with refusal("too_many_inputs", "'join'", "100,000"):
        graph.schedule_update(add_work=[work[-1], Work("join", "give", after=names)])
    graph.schedule_update(add_work=[Work("join", "give", after=names[:-1])])
    assert len(graph.work("join").deferred.waiting_for) == 100_000


@pytest.mark.parametrize(
    "number",
    [math.nan, math.inf, -1, 10**5000, "1"],
    ids=["nan", "inf", "negative", "huge", "text"],
)
def test_a_setting_that_is_no_usable_number_is_refused(system, graph, refusal, number):
    for call in (
        lambda: graph.schedule_update([Work("a", "give", timeout=number)]),
        lambda: graph.schedule_update([Work("a", "give", retry=Retry(number))]),
        lambda: graph.schedule_update([Work("a", "give", retry=Retry(2, delay=number))]),
        lambda: graph.reconcile_and_wait(number),
        lambda: graph.subscribe(after=number),
        lambda: replay(system.log, "g", at=number),
    ):
        with refusal("invalid_argument"):
            call()


def reason_of(action):
    try:
        return action()
    except GraphError as error:
        return error.reason


def test_a_key_takes_8192_characters_and_its_item_can_be_named(open_system):
    longest = "https://example.test/?sig=".ljust(8192, "界")

    def crawl(run):
        run.emit(1, key=longest)
        refusal = reason_of(lambda: run.emit(2, key=longest + "x"))
        run.emit(3, key="short")
        return refusal

    agents = {"crawl": crawl, "read": lambda run: [run.key, run.wait("q")]}
    graph = open_system(agents).graph("g")
    drive(graph, Work("crawl", "crawl"), Work("read", "read", each="crawl", approval=True))
    graph = open_system(agents).graph("g")
    for key in (longest, "short"):
        graph.approve(f"read/{key}")
        graph.send(f"read/{key}", "q", 1)
    assert drive(graph).status == "reconciled"
    assert graph.output("crawl") == "invalid_id"
    assert graph.output("read") == {longest: [longest, 1], "short": ["short", 1]}


def test_the_step_past_the_limit_is_refused_and_the_others_are_kept(open_system, monkeypatch):
    monkeypatch.setattr(journal_checks, "MAX_JOURNAL_NAMES", 3)

    def agent(run):
        run.sleep("nap", 0)
        kept = [run.step(f"s{n}", int, n) for n in range(2)]
        return kept, reason_of(lambda: run.step("more", int)), reason_of(lambda: run.wait("q"))

    graph = open_system({"a": agent}).graph("g")
    assert drive(graph, Work("w", "a")).status == "reconciled"
    assert graph.output("w") == [[0, 1], "too_many_steps", "too_many_steps"]
    assert graph.work("w").steps == ["s0", "s1"]


def test_calls_go_200_deep(open_system):
    def descend(run):
        outcome = reason_of(lambda: run.call("c", Work("w", "descend", args=run.args + 1)))
        return [run.args, outcome] if isinstance(outcome, str) else outcome

    system = open_system({"descend": descend}, max_concurrency=1)
    graph = system.graph("g")
    assert drive(graph, Work("w", "descend", args=0)).status == "reconciled"
    assert graph.output("w") == [200, "call_too_deep"]
    assert replay(system.log, "g") == graph.view()


def test_work_holds_only_so_many_answers_that_it_has_not_asked_for(open_system, monkeypatch):
    monkeypatch.setattr(journal_checks, "MAX_EARLY_ANSWERS", 3)
    graph = open_system({"a": lambda run: [run.wait(name) for name in "qxr"]}).graph("g")
    drive(graph, Work("w", "a"))
    for name in "xyz":
        graph.send("w", name, name)
    with refused("too_many_answers", "'w'"):
        graph.send("w", "r")
    graph.send("w", "q", "asked")
    drive(graph)
    graph.send("w", "another", "there is room again")
    graph.send("w", "r", "asked")
    drive(graph)
    assert graph.output("w") == ["asked", "x", "asked"]
