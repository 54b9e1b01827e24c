"""What the console costs: `python -m bench.console FOLDER [LOG]`. It needs the extra `test`.

On a log of 100,000 runs, or on a copy of LOG, it times each screen in Chromium from a new page's
request until its content is there. Then a host takes steps, in turns with no page open and with
five, which show the overview, the runs, the inbox, and a busy run twice.
"""

import os
import shutil
import statistics
import subprocess
import sys
import time
from itertools import count
from pathlib import Path
from typing import Any

from playwright.sync_api import sync_playwright

from graphfold.actors import Run, System, agent

RUNS, WAVE, ROUNDS, SECONDS = 100_000, 1_000, 7, 5.0
SCREENS = {
    "/?": ".tile",
    "/runs?": "td.id",
    "/runs?state=waiting&": "td.id",
    "/runs?label=tenant=t7&since=1m&": "td.id, .empty",
    "/runs?since=2099-01-01&": ".empty",
    "/inbox?": ".card",
    "/run?id=watched&": "#panel h2",
}


@agent
def ticket(run: Run, number: int) -> int:
    run.step("model", lambda: run.spend(usd=0.01) and None)
    return run.wait("amount", ask={"ticket": number}, type=int) if number % 10 == 0 else number


@agent
def stepping(run: Run) -> None:
    """A conversation that never rests, so that its page always has something new."""
    for number in range(50):
        run.step(f"step-{number}", next, STEPS)
    run.again(None)


STEPS = count()


def fill(system: System, first: int, end: int) -> None:
    for start in range(first, end, WAVE):
        numbers = range(start, min(start + WAVE, end))
        for handle in [system.start(ticket, n, labels={"tenant": f"t{n % 50}"}) for n in numbers]:
            handle.graph.reconcile_and_wait()


def steps_per_second() -> float:
    time.sleep(1)  # For pages to settle.
    first, start = next(STEPS), time.perf_counter()
    time.sleep(SECONDS)
    return (next(STEPS) - first) / (time.perf_counter() - start)


def cpu_seconds(pid: int) -> float:
    """The command does its work in a child."""
    child = Path(f"/proc/{pid}/task/{pid}/children").read_text().split()[0]
    fields = Path(f"/proc/{child}/stat").read_text().rpartition(")")[2].split()
    return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")


def measure(system: System, browser: Any, link: str, pid: int) -> None:
    def visit(path: str) -> tuple[Any, float]:
        page = browser.new_page()
        start = time.perf_counter()
        page.goto(link.replace("/?", path))
        page.wait_for_function("(content) => document.querySelector(content)", arg=SCREENS[path])
        return page, time.perf_counter() - start

    system.start(stepping, id="watched")
    for path in SCREENS:
        times: list[float] = []
        for _ in range(3):
            page, seconds = visit(path)
            times.append(seconds)
            page.close()
        print(f"{path[:-1]}: median {statistics.median(times):.2f} s, longest {max(times):.2f} s")
    ratios: list[float] = []
    for _ in range(ROUNDS):
        alone = steps_per_second()
        pages = [visit(each)[0] for each in ("/?", "/runs?", "/inbox?", *["/run?id=watched&"] * 2)]
        cpu, start = cpu_seconds(pid), time.perf_counter()
        ratios.append(steps_per_second() / alone)
        share = (cpu_seconds(pid) - cpu) / (time.perf_counter() - start)
        print(f"{alone:,.0f} steps/s alone, {alone * ratios[-1]:,.0f} with five pages; ", end="")
        print(f"the console took {share:.0%} of a core")
        for page in pages:
            page.close()
    print(f"five pages slow the host by {1 - statistics.median(ratios):.1%}, in the median")


if __name__ == "__main__":
    log = Path(sys.argv[1], "log")
    if sys.argv[2:]:
        shutil.copytree(sys.argv[2], log)
    with System(log, [ticket, stepping], shared=True) as system, sync_playwright() as playwright:
        fill(system, 0, WAVE if sys.argv[2:] else RUNS)
        print(f"{sum(system.stats().counts.values()):,} runs")
        command = [sys.executable, "-P", "-m", "graphfold.cli", "ui", log]
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as console:
            try:
                flags = ["--disable-gpu", "--disable-background-networking"]
                program = shutil.which("chromium")
                browser = playwright.chromium.launch(executable_path=program, args=flags)
                measure(system, browser, console.stdout.readline().strip(), console.pid)
            finally:
                console.terminate()
                system.handle("watched").cancel()
