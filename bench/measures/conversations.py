"""What a turn costs as a conversation grows, and what idle conversations hold."""

from ..results import Row, Section, Target, growth_rows, judged, median_row, ratio_row
from ..runner import Runner, Trial
from ..settings import Settings

PROBES = "bench.probes.conversations"
OVER_PLAIN = Target("at most", 5)
MODELS = {"openai": "through the OpenAI client", "function": "on a model that is a function"}


def measure(runner: Runner, settings: Settings) -> Section:
    late, idle = settings.sizes.scaling_chain_steps[1], settings.sizes.scaling_widths[1]
    early = max(late // 100, 3)
    rows = [
        *_with_again(runner, early, late),
        *_pydantic_ai(runner, early, settings.sizes.long_repeats),
        *_idle(runner, idle),
    ]
    return Section("Conversations", rows)


def _with_again(runner: Runner, early: int, late: int) -> list[Row]:
    found = runner.once(Trial.of(f"{PROBES}:turns_with_again", early=early, late=late))

    def by_turn(unit: str) -> dict[str, list[float]]:
        turns = {"early": early, "late": late}
        return {f"turn {turn:,}": found.values(f"{when}_{unit}") for when, turn in turns.items()}

    return [
        *growth_rows("CPU for a turn with `again`", by_turn("ms"), "ms"),
        *growth_rows("the host's memory", by_turn("mb"), "MB"),
    ]


def _pydantic_ai(runner: Runner, turns: int, repeats: int) -> list[Row]:
    trials = {m: Trial.of(f"{PROBES}:pydantic_ai_turns", turns=turns, model=m) for m in MODELS}
    rows: list[Row] = []
    for model, found in runner.interleave(trials, repeats).items():
        what = f"CPU for pydantic-ai's message {turns}, {MODELS[model]}"
        plain = median_row(f"{what}, without graphfold", found.values("plain_ms"), "ms")
        durable = median_row("the same in one durable run", found.values("durable_ms"), "ms")
        rows += [plain, durable, ratio_row("their ratio", durable.value, plain.value, OVER_PLAIN)]
    return rows


def _idle(runner: Runner, count: int) -> list[Row]:
    def restarted(count: int) -> dict[str, float]:
        log = runner.once(Trial.of(f"{PROBES}:leave_idle", count=count)).directory
        return runner.once(Trial.of(f"{PROBES}:restart", log=str(log), count=count)).runs[0]

    one, many = restarted(1), restarted(count)
    what = f"{count:,} idle conversations add to a restarted host"
    threads = Row(f"threads that {what}", many["threads"] - one["threads"], "threads")
    return [
        judged(threads, Target("at most", 0)),
        judged(Row(f"memory that {what}", many["mb"] - one["mb"], "MB"), Target("under", 50)),
        Row("from its `recover()` to a first reply", many["ms"], "ms"),
    ]
