"""`@agent(cron=...)`: each tick runs once, or is skipped on the record."""

import queue
import random
from datetime import UTC, datetime, timedelta
from zoneinfo import ZoneInfo

import pytest
from support import PATIENCE, refused
from support.audit import cli, verified

from graphfold.actors import FakeClock, Limit, Run, System, agent, step
from graphfold.projections import verify

BERLIN = ZoneInfo("Europe/Berlin")
DAY = timedelta(days=1)
NOON = datetime(2027, 1, 1, 12, tzinfo=UTC)


@pytest.fixture
def clock():
    return FakeClock(NOON)


def recording(ticks, cron="0 3 * * *", **options):
    @agent(cron=cron, **options)
    def nightly(run: Run, tick: datetime) -> None:
        ticks.append(tick)

    return nightly


def test_a_year_in_berlin_with_restarts_and_two_hosts(log_path, clock):
    ticks, rng = [], random.Random(28)
    nightly = recording(ticks, "30 2 * * *", timezone="Europe/Berlin")

    def host():
        return System(log_path, [nightly], clock=clock, shared=True)

    # Restarts around both changes of the clock, also within the hour that is repeated.
    changes = [datetime(2027, *day, 1, tzinfo=UTC) for day in ((3, 28), (10, 31))]
    stops = [each + timedelta(minutes=n) for each in changes for n in (-31, -30, 0, 10, 30)]
    stops += [NOON + rng.random() * 365 * DAY for _ in range(10)]
    hosts = [host(), host()]
    try:
        for stop in (*sorted(stops), NOON + 365 * DAY):
            for each in hosts:
                each.recover()
            clock.advance(stop.timestamp() - clock())
            hosts.pop([each.is_leader for each in hosts].index(True)).close()
            hosts.append(host())
        assert hosts[0].stats().counts == {"completed": 365}
    finally:
        for each in hosts:
            each.close()
    local = [tick.astimezone(BERLIN) for tick in ticks]
    assert [each.date() for each in local] == [(NOON + n * DAY).date() for n in range(1, 366)]
    assert [f"{each:%F %R}" for each in local if each.minute != 30] == ["2027-03-28 03:00"]


def test_only_a_recovered_system_ticks_and_a_new_schedule_has_missed_nothing(open_system, clock):
    ticks = []
    open_system([recording(ticks)], clock=clock)
    clock.advance(2 * DAY)
    for cron in ("0 3 * * *", "0 3 * * *", "0 4 * * *"):
        system = open_system([recording(ticks, cron)], clock=clock)
        system.recover()
        clock.advance(0)
        system.prune(clock() + 1)
    assert ticks == []
    clock.advance(DAY)
    assert ticks == [datetime(2027, 1, 4, 4, tzinfo=UTC)]
    assert [each.id for each in system.find({"cron": "nightly"}).items] == [
        "nightly@2027-01-04T04:00:00Z"
    ]


def test_a_schedule_that_is_rolled_back_runs_no_tick_from_before_the_last(open_system, clock):
    ticks = []
    for cron in ("0 3 * * *", "0 5 * * *", "0 3 * * *"):
        with open_system([recording(ticks, cron)], clock=clock) as system:
            system.recover()
            clock.advance(DAY)
    assert [(each.day, each.hour) for each in ticks] == [(2, 3), (3, 5), (4, 3)]


def test_after_downtime_the_latest_tick_runs_and_a_prune_changes_nothing(open_system, clock):
    ticks = []
    for down in (0, 5, 0, 0, 1):
        clock.advance(down * DAY)
        with open_system([recording(ticks)], clock=clock) as system:
            system.recover()
            clock.advance(0)
            system.prune(clock() + 1)
    assert [tick.day for tick in ticks] == [6, 7]


def test_a_tick_is_skipped_while_the_last_run_is_unfinished(open_system, clock):
    @agent(cron="0 3 * * *")
    def slow(run: Run) -> None:
        run.sleep("work", 2.5 * DAY)

    def started():
        return [each.id[13:15] for each in system.find(agent=slow).items]

    system = open_system([slow], clock=clock)
    system.recover()
    clock.advance(3.5 * DAY)
    assert started() == ["02"]
    with system.handle("slow@2027-01-02T03:00:00Z").graph.subscribe() as events:
        skips = (each.time for each in events if each.kind == "tick_skipped")
        assert [datetime.fromtimestamp(next(skips), UTC).day for _ in range(2)] == [3, 4]
    system.prune(clock() + 1)
    system = open_system([slow], clock=clock)
    system.recover()
    clock.advance(DAY)
    assert started() == ["05"]
    assert verify(system.log).position == system.log.position


def test_a_skipped_tick_is_no_news_for_a_supervisor(open_system, clock):
    turns = []
    system = open_system([recording([])], clock=clock, supervisor=turns.append)
    assert system.recover() == system.recover() == []
    clock.advance(0)
    assert (len(system.graph_ids()), turns) == (2, [])


def test_a_fork_of_a_tick_is_not_taken_for_the_last_tick(log_path, clock):
    nightly = agent(name="nightly", cron="0 3 * * *")(lambda run, at: run.wait("ok"))
    with System(log_path, [nightly], clock=clock) as system:
        system.recover()
        clock.advance(DAY)
        first = system.handle("nightly@2027-01-02T03:00:00Z")
        first.fork("ok", id="ended").send("ok")
        clock.advance(DAY)
        first.fork("ok", id="open")
        first.send("ok")
        clock.advance(DAY)
        ids = [each.id for each in system.find().items]
    assert ids == ["nightly@2027-01-04T03:00:00Z", "open", "ended", first.id]


def test_ticks_come_on_the_real_clock(open_system):
    ticks = queue.Queue()
    open_system([agent(name="often", cron="* * * * * *")(lambda run, at: ticks.put(at))]).recover()
    assert datetime.fromisoformat(ticks.get(timeout=PATIENCE)).microsecond == 0


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"cron": "0 25 * * *"}, ["0 25 * * *", "hour"]),
        ({"cron": "nightly"}, ["nightly"]),
        ({"cron": "0 0 31 2 *"}, ["0 0 31 2 *"]),
        ({"timezone": "Europe/Bonn"}, ["Europe/Bonn"]),
        ({"timezone": "../etc"}, ["../etc"]),
        ({"timezone": "Europe"}, ["timezone"]),
        ({"cron": None, "timezone": "Europe/Berlin"}, ["cron"]),
    ],
)
def test_a_bad_schedule_is_refused_at_decoration(options, words):
    with refused("invalid_argument", *words):
        recording([], **options)


def test_an_agent_that_no_tick_could_start_is_refused():
    def count(run: Run, number: int) -> None: ...

    with refused("wrong_type", "tick"):
        agent(cron="0 3 * * *")(count)
    with refused("label_missing", "tenant"):
        recording([], limit=Limit("model", concurrency=1, by="tenant"))


def test_a_copy_asks_before_a_tick_that_the_original_may_have_run(log_path, tmp_path, clock):
    paid, copy = [], tmp_path / "copy"

    @step(replay="confirm")
    def pay(day: int) -> None:
        paid.append(day)

    payroll = agent(name="payroll", cron="0 3 * * *")(lambda run, at: pay(int(at[8:10])))
    with System(log_path, [payroll], clock=clock) as system:
        system.recover()
        clock.advance(DAY)
        cli("backup", log_path, copy)
        clock.advance(DAY)
    with System(copy, [payroll], clock=clock) as system:
        system.recover()
        clock.advance(0)
        assert (paid, system.stats().waiting) == ([2, 3], {"replay_confirm_required": 1})
        system.handle("payroll@2027-01-03T03:00:00Z").graph.resolve("payroll", None)
        clock.advance(DAY)
    clock.advance(DAY)
    with System(copy, [payroll], clock=clock) as system:  # This one only the copy has missed.
        system.recover()
        clock.advance(0)
    assert paid == [2, 3, 4, 5]
    verified(copy)
