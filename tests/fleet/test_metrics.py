"""The metrics of `instrument`, as the OpenTelemetry SDK's reader gets them."""

import asyncio

import pytest
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import InMemoryMetricReader
from support import PATIENCE

from graphfold.actors import AsyncSystem, FakeClock, Run, System, agent
from graphfold.integrations.opentelemetry import instrument


@agent
def job(run: Run, divisor: int) -> None:
    run.step("divide", lambda: 1 / divisor)
    run.wait("question")


def measured(system, **options):
    """Gives a function that collects each metric's unit and points."""
    reader = InMemoryMetricReader()
    instrument(system, meter_provider=MeterProvider([reader], shutdown_on_exit=False), **options)

    def collect():
        data = reader.get_metrics_data()
        found = data.resource_metrics[0].scope_metrics[0].metrics if data else []
        return {each.name: (each.unit, each.data.data_points) for each in found}

    return collect


def values(points, field="value"):
    return {tuple(sorted(p.attributes.values())): getattr(p, field) for p in points}


@pytest.mark.parametrize("labels", [(), ["plan", "absent"]])
def test_stats_and_times_arrive_with_only_the_labels_that_were_asked_for(open_system, labels):
    system = open_system([job], clock=(clock := FakeClock()))
    collect = measured(system, labels=labels)
    for divisor in (0, 1, 1):
        system.start(job, divisor, labels={"tenant": "acme", "plan": "pro"})
    clock.advance(0)
    found = collect()
    assert {name: unit for name, (unit, _) in found.items()} == {
        "graphfold.run.count": "{run}",
        "graphfold.run.waiting": "{run}",
        "graphfold.work.due.age": "s",
        "graphfold.log.size": "By",
        "graphfold.step.duration": "s",
        "graphfold.commit.duration": "s",
    }
    counts = values(found["graphfold.run.count"][1])
    assert (counts["failed",], counts["waiting",], counts["running",]) == (1, 2, 0)
    assert values(found["graphfold.run.waiting"][1]) == {("answer_required",): 2}
    assert values(found["graphfold.log.size"][1]) == {(): system.stats().log_bytes}
    plan = ("pro",) if labels else ()
    assert values(found["graphfold.step.duration"][1], "count") == {
        ("completed", "job", *plan): 2,
        ("ZeroDivisionError", "failed", "job", *plan): 1,
    }
    (commits,) = found["graphfold.commit.duration"][1]
    assert commits.count >= 3 and 0 < commits.min <= commits.max < PATIENCE
    assert collect()["graphfold.commit.duration"][1][0].count == commits.count


def test_only_an_open_leader_reports_the_log(log_path):
    async def main():
        async with AsyncSystem(log_path, [job], shared=True) as leader:
            with System(log_path, [job], shared=True) as follower:
                assert measured(follower)() == {}
            collect = measured(leader)
            assert "graphfold.run.count" in collect()
        assert collect() == {}

    asyncio.run(main())
