"""Three recorded scientific workflows, from the WfInstances collection of the WfCommons project.

They are not ours to ship. GRAPHFOLD_WORKFLOWS names a folder with a file for each, which has one
task a line: its `id`, its `parents` and its `seconds`.
"""

import json
import os
import time
from pathlib import Path

import pytest

from graphfold.actors import Work
from graphfold.projections import replay

WORKFLOWS = os.environ.get("GRAPHFOLD_WORKFLOWS")
LONGEST_SLEEP = 0.05


@pytest.mark.skipif(not WORKFLOWS, reason="GRAPHFOLD_WORKFLOWS is not set")
@pytest.mark.parametrize("slots", [512, 3])
@pytest.mark.parametrize("name", ["rnaseq", "montage", "seismology"])
def test_every_task_runs_once_and_after_its_parents(open_system, name, slots):
    file = Path(WORKFLOWS, f"{name}.jsonl")
    tasks = [json.loads(line) for line in file.read_text().splitlines()]
    scale = LONGEST_SLEEP / max(task["seconds"] for task in tasks) * min(1, slots / 32)
    journal = []

    def sleep(run):
        journal.append(("start", run.work_id))
        time.sleep(run.args)
        journal.append(("end", run.work_id))
        return {"id": run.work_id, "read": [value["id"] for value in run.inputs.values()]}

    system = open_system({"sleep": sleep}, max_concurrency=slots)
    graph = system.graph(name)
    graph.schedule_update(
        add_work=[
            Work(task["id"], agent="sleep", args=task["seconds"] * scale, after=task["parents"])
            for task in tasks
        ]
    )
    assert graph.reconcile_and_wait().status == "reconciled"

    moment = {entry: index for index, entry in enumerate(journal)}
    assert len(journal) == len(moment) == 2 * len(tasks)
    for task in tasks:
        assert all(moment["end", each] < moment["start", task["id"]] for each in task["parents"])
        assert graph.output(task["id"])["read"] == task["parents"]
    assert replay(system.log, name) == graph.view()
