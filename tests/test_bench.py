"""The benchmarks run at a tiny size and refuse work that was not done. No timing is asserted."""

import json
import math
import subprocess
import sys
import tracemalloc
from contextlib import closing
from pathlib import Path
from pkgutil import resolve_name
from xml.etree import ElementTree

import pytest

# The benchmarks are not installed with the package.
sys.path.append(str(Path(__file__).parent.parent))

from bench.checks import BenchError
from bench.engines.sqlite import check_durable, connect_durably
from bench.markdown import write_section
from bench.measures import GROUPS, MEASURES, WITH_OPTION
from bench.peers import DISTRIBUTIONS, installed_peers, without_telemetry
from bench.results import Section, Target, growth_rows, ratio_row
from bench.runner import PROJECT_ROOT, Checkout, Runner, Trial
from bench.settings import TINY, Settings
from bench.workloads import Workload, chain, critical_path, fan_out, recorded_workflow
from graphfold.actors import System, Work

DIAMOND = [
    {"id": "join", "parents": ["slow", "quick"], "seconds": 1},
    {"id": "start", "parents": [], "seconds": 2},
    {"id": "slow", "parents": ["start"], "seconds": 7},
    {"id": "quick", "parents": ["start"], "seconds": 3},
]


def run_bench(scratch, *arguments):
    command = [sys.executable, "-m", "bench", "--tiny", "--scratch", scratch, *arguments]
    return subprocess.run(command, cwd=PROJECT_ROOT, capture_output=True, text=True)


def report_of(scratch, *arguments):
    process = run_bench(scratch, "--json", *arguments)
    assert process.returncode == 0, process.stderr
    return json.loads(process.stdout)


def write_workflow(file, tasks):
    file.write_text("".join(json.dumps(task) + "\n" for task in tasks))
    return str(file)


def verdicts_of(section):
    return {row["verdict"] for row in section["rows"] if "target" in row}


def test_the_comparisons_run_without_peers(tmp_path):
    workflow = write_workflow(tmp_path / "diamond.jsonl", DIAMOND)
    chart, page = tmp_path / "chart.svg", tmp_path / "page.md"
    outputs = ["--chart", chart, "--markdown", page]

    report = report_of(tmp_path, "peers", "--no-peers", "--workflows", tmp_path, *outputs)

    assert list(report["measures"]) == [*GROUPS["peers"], "workflows"]
    for name, section in report["measures"].items():
        if name in ("runs", "fold", "chain", "fan-out", "steps"):
            assert verdicts_of(section) == {"not measured"}
        else:
            assert verdicts_of(section) and verdicts_of(section) <= {"met", "missed"}
        assert section["title"] in page.read_text()
    assert "graphfold, a fan-out of 20" in ElementTree.parse(chart).getroot().itertext()
    assert tmp_path.name not in json.dumps(report)
    assert set(tmp_path.iterdir()) == {Path(workflow), chart, page}


@pytest.mark.parametrize(
    "name", [n for n in MEASURES if n not in {*GROUPS["peers"], *WITH_OPTION, "busy-host"}]
)
def test_every_other_measure_runs(tmp_path, monkeypatch, name):
    # A process for each of these trials would take most of a minute.
    def run_here(trial, directory):
        return resolve_name(trial.probe)(directory, **json.loads(trial.arguments))

    monkeypatch.setattr("bench.runner._run_in_new_process", run_here)
    try:
        section = MEASURES[name](Runner(tmp_path), Settings(sizes=TINY, peers=frozenset()))
    finally:
        tracemalloc.stop()

    assert all(math.isfinite(row.value) for row in section.rows if "DBOS" not in row.label)
    assert any(row.verdict for row in section.rows) == (name != "fold-stages")


def test_another_checkout_runs_its_own_probes(tmp_path):
    other = tmp_path / "other"
    (other / "bench").mkdir(parents=True)
    (other / "bench/__init__.py").touch()
    (other / "bench/worker.py").write_text("print('{\"seconds\": 7}')")
    trial = Trial.of("absent:probe").within(Checkout(Path(sys.executable), other))

    assert Runner(tmp_path).once(trial).runs == [{"seconds": 7}]


def test_a_checkout_is_compared_with_itself(tmp_path):
    rows = report_of(tmp_path, "--against", sys.executable)["measures"]["against"]["rows"]

    ratios = {row["label"]: row["value"] for row in rows if "target" in row}
    compared = [label.partition(",")[0] for label in ratios]
    assert compared == ["fold", "chain", "fan-out", "durable steps", "resuming"]
    assert ratios["fold, here over there"] == pytest.approx(rows[0]["value"] / rows[1]["value"])


def test_a_failed_measure_does_not_stop_the_next(tmp_path):
    process = run_bench(tmp_path, "--json", "workflows", "supervisor", "--workflows", tmp_path)

    assert process.returncode == 1
    assert "error in workflows" in process.stderr
    assert list(json.loads(process.stdout)["measures"]) == ["supervisor"]


def test_a_page_gets_new_figures_and_keeps_its_prose(tmp_path):
    page = tmp_path / "page.md"
    page.write_text("Before.\n<!-- bench: a -->\nold\n<!-- end -->\nAfter.\n")
    rows = growth_rows("cost", {"10": [100, 300, 200], "100": [400]}, "µs")

    write_section(page, "b", Section("Other", []))
    write_section(page, "a", Section("Title", rows))

    assert page.read_text(encoding="utf-8").splitlines()[:14] == [
        "Before.",
        "<!-- bench: a -->",
        "**Title**",
        "",
        "| | Median | Range | Target |",
        "|---|--:|--:|---|",
        "| cost, at 10 | 200 µs | 100 to 300 |  |",
        "| cost, at 100 | 400 µs |  |  |",
        "| cost, growth | 2.00 x |  | at most 1.3: **missed** |",
        "<!-- end -->",
        "After.",
        "",
        "<!-- bench: b -->",
        "**Other**",
    ]


@pytest.mark.skipif(installed_peers() != set(DISTRIBUTIONS), reason="needs the `bench` extra")
def test_peers_run_beside_graphfold(tmp_path):
    measures = report_of(tmp_path, "fold", "chain", "fan-out", "steps", "uneven")["measures"]

    for name, section in measures.items():
        peers = {"fold": {"eventsourcing"}, "steps": {"DBOS"}}.get(name, {"LangGraph", "DBOS"})
        assert {row.get("system") for row in section["rows"]} - {None} == {"graphfold", *peers}
    ours, *theirs, lead = [row["value"] for row in measures["chain"]["rows"]]
    assert lead == pytest.approx(ours / max(theirs))


def test_a_chain_runs_beside_a_busy_thread(tmp_path):
    (row,) = report_of(tmp_path, "--no-peers", "busy-host")["measures"]["busy-host"]["rows"]

    assert (row["system"], row["unit"]) == ("graphfold", "steps/s")


def test_fold_reads_a_users_log_beside_its_writer(tmp_path):
    with System(tmp_path / "log", agents={"echo": lambda run: run.work_id}) as system:
        for graph in map(system.graph, ["one", "two"]):
            graph.schedule_update(
                add_work=[Work("a", agent="echo"), Work("b", agent="echo", after=["a"])]
            )
            graph.reconcile_and_wait()
        process = run_bench(tmp_path, "--log", tmp_path / "log")
        events = system.log.position

    assert process.returncode == 0, process.stderr
    assert f"your log of {events} events" in process.stdout
    for view in ("schedule", "records", "routes", "readiness"):
        assert f"{view} alone" in process.stdout


def test_a_folder_that_is_no_log_is_refused_without_a_traceback(tmp_path):
    process = run_bench(tmp_path, "--log", tmp_path)

    assert process.returncode == 1
    assert "there is no log" in process.stderr
    assert "Traceback" not in process.stderr


@pytest.mark.parametrize("arguments", [["sprint"], ["workflows"], ["chain", "--chart", "absent/c"]])
def test_a_wrong_call_is_refused(tmp_path, arguments):
    assert run_bench(tmp_path, *arguments).returncode == 2


def test_a_workload_refuses_a_step_before_its_parent():
    with pytest.raises(BenchError, match="inputs"):
        Workload(chain(2)).step("step-1", [1])


def test_a_workload_refuses_a_join_that_lacks_an_input():
    workload = Workload(fan_out(2))
    outputs = [workload.step("branch-0", []), workload.step("branch-1", [])]
    with pytest.raises(BenchError, match="inputs"):
        workload.step("join", outputs[:1])


@pytest.mark.parametrize(
    ("runs", "output", "problem"),
    [(0, 1, "steps finished"), (2, 1, "steps started"), (1, 9, "final outputs")],
)
def test_a_workload_refuses_skipped_repeated_or_wrong_work(runs, output, problem):
    workload = Workload(chain(1))
    for _ in range(runs):
        workload.step("step-0", [])
    with pytest.raises(BenchError, match=problem):
        workload.check({"step-0": output})


def test_a_workflow_is_scaled_to_its_critical_path(tmp_path):
    tasks = recorded_workflow(write_workflow(tmp_path / "diamond.jsonl", DIAMOND), 5.0)

    assert [task.seconds for task in tasks] == [0.5, 1.0, 3.5, 1.5]
    assert critical_path(tasks) == 5.0


@pytest.mark.parametrize(
    "tasks",
    [
        [],
        [{"parents": [], "seconds": 1}],
        [{"id": "a", "parents": ["absent"], "seconds": 1}],
        [{"id": "a", "parents": ["a"], "seconds": 1}],
        [{"id": "a", "parents": [], "seconds": 1}] * 2,
    ],
)
def test_a_bad_workflow_is_refused_by_name(tmp_path, tasks):
    with pytest.raises(BenchError, match=r"bad\.jsonl"):
        recorded_workflow(write_workflow(tmp_path / "bad.jsonl", tasks), 5.0)


@pytest.mark.parametrize("pragma", ["synchronous=NORMAL", "journal_mode=MEMORY"])
def test_a_peer_with_weaker_durability_is_refused(tmp_path, pragma):
    with closing(connect_durably(tmp_path / "peer.sqlite")) as connection:
        check_durable(connection)
        connection.execute(f"PRAGMA {pragma}")
        with pytest.raises(BenchError, match=pragma.partition("=")[0]):
            check_durable(connection)


def test_peers_do_not_inherit_telemetry_settings():
    inherited = {"LANGSMITH_TRACING_V2": "true", "DBOS__CLOUD": "true", "LANG": "C"}

    environment = without_telemetry(inherited)

    assert "DBOS__CLOUD" not in environment
    assert environment["LANGSMITH_TRACING_V2"] == "false"
    assert environment["LANG"] == "C"


@pytest.mark.parametrize(
    ("relation", "verdicts"),
    [
        ("at least", ["missed", "met", "met"]),
        ("at most", ["met", "met", "missed"]),
        ("under", ["met", "missed", "missed"]),
    ],
)
def test_a_ratio_is_judged_against_its_target(relation, verdicts):
    rows = [ratio_row("ratio", value, 10, Target(relation, 2)) for value in (19, 20, 21)]

    assert [row.verdict for row in rows] == verdicts
