"""The benchmarks run at a tiny size and refuse work that was not done. No timing is asserted."""

import json
import subprocess
import sys
from contextlib import closing
from pathlib import Path
from xml.etree import ElementTree

import pytest

# The benchmarks are not installed with the package.
sys.path.append(str(Path(__file__).parent.parent))

from bench.checks import BenchError
from bench.engines.sqlite import check_durable, connect_durably
from bench.measures import STANDARD
from bench.peers import DISTRIBUTIONS, installed_peers, without_telemetry
from bench.results import Target, ratio_row
from bench.runner import PROJECT_ROOT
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


def test_every_measure_runs_without_peers(tmp_path):
    workflow = write_workflow(tmp_path / "diamond.jsonl", DIAMOND)
    chart = tmp_path / "chart.svg"

    report = report_of(tmp_path, "--no-peers", "--workflows", tmp_path, "--chart", chart)

    assert list(report["measures"]) == [*STANDARD, "workflows"]
    for name, section in report["measures"].items():
        verdicts = {row["verdict"] for row in section["rows"] if "target" in row}
        if name in ("fold", "chain", "fan-out"):
            assert verdicts == {"not measured"}
        else:
            assert verdicts and verdicts <= {"met", "missed"}
    assert "graphfold, all four views" in ElementTree.parse(chart).getroot().itertext()
    assert tmp_path.name not in json.dumps(report)
    assert set(tmp_path.iterdir()) == {Path(workflow), chart}


@pytest.mark.skipif(installed_peers() != set(DISTRIBUTIONS), reason="needs the `bench` extra")
def test_peers_run_beside_graphfold(tmp_path):
    measures = report_of(tmp_path, "fold", "chain", "fan-out", "uneven")["measures"]

    for name, section in measures.items():
        peers = {"eventsourcing"} if name == "fold" else {"LangGraph", "DBOS"}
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
        process = run_bench(tmp_path, "fold", "--log", tmp_path / "log")
        events = system.log.position

    assert process.returncode == 0, process.stderr
    assert f"your log of {events} events" in process.stdout
    for view in ("schedule", "records", "routes", "readiness"):
        assert f"{view} alone" in process.stdout


def test_a_folder_that_is_no_log_is_refused_without_a_traceback(tmp_path):
    process = run_bench(tmp_path, "fold", "--log", tmp_path)

    assert process.returncode == 1
    assert "there is no log" in process.stderr
    assert "Traceback" not in process.stderr


@pytest.mark.parametrize("arguments", [["sprint"], ["workflows"], ["chain", "--log", "."]])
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
