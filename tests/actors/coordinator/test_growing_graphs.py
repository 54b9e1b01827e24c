"""A crawl by recursive calls, and a redo of a recorded workflow's root."""

import json
import os
from collections import Counter
from pathlib import Path

import pytest
from support.kills import KillableHost

from graphfold.actors import Work

PAGES = int(os.environ.get("GRAPHFOLD_CRAWL_PAGES", "120"))
WORKFLOWS = os.environ.get("GRAPHFOLD_WORKFLOWS")


@pytest.fixture
def host(log_path):
    with KillableHost(log_path) as host:
        host.open()
        yield host


def test_a_recursive_crawl_needs_one_slot_and_fetches_each_page_once(host):
    def fetch(page):
        return [link for link in range(4 * page + 1, 4 * page + 5) if link < PAGES]

    def crawl(run):
        links = run.step(f"fetch {run.args}", fetch, run.args)
        found = run.call("links", [Work(str(link), "crawl", args=link) for link in links])
        return 1 + sum(found.values())

    host.open(crawl=crawl)
    host.add_and_die(Work("0", "crawl", args=0), at=f"fetch {PAGES // 2}")
    assert (host.drive().status, host.graph.output("0")) == ("reconciled", PAGES)
    fetches = Counter(mark for mark in host.ran() if mark.startswith("fetch"))
    assert fetches == Counter(f"fetch {page}" for page in [*range(PAGES), PAGES // 2])


@pytest.mark.skipif(not WORKFLOWS, reason="GRAPHFOLD_WORKFLOWS is not set")
@pytest.mark.parametrize("name", ["rnaseq", "montage", "seismology"])
def test_redoing_a_root_reruns_its_descendants_once_each_and_nothing_else(host, name):
    lines = Path(WORKFLOWS, f"{name}.jsonl").read_text().splitlines()
    parents = {task["id"]: task["parents"] for task in map(json.loads, lines)}
    host.open(max_concurrency=8, task=lambda run: run.run_id)
    host.drive(*(Work(task, "task", after=after) for task, after in parents.items()))
    for root in [task for task, after in parents.items() if not after][:20]:
        reached = {root}
        while more := {task for task in parents if reached & set(parents[task])} - reached:
            reached |= more
        host.ran()
        host.graph.redo(root)
        assert host.drive().status == "reconciled"
        assert sorted(host.ran()) == sorted(reached)
