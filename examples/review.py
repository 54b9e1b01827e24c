"""Review a folder of Python source: one work item per file, joined per package and into a report.

Stop it at any moment and run it again, and it resumes. A work id ends in a digest of all that the
work reads, so after an edit only that file, its package and the report are new work.
"""

import argparse
import ast
import hashlib
import importlib.util
import shlex
import sys
import sysconfig
import threading
import warnings
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from rich import box
from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress
from rich.table import Table
from rich.text import Text

from graphfold.actors import Graph, Run, System, Work
from graphfold.eventlog import GraphError

MAX_BRANCHES = 20
MAX_FILE_BYTES = 4_000_000
SHOWN_PER_RULE = 3
RULES = {
    "Not readable as Python": "nothing else in the file was checked",
    "Mutable default": "all calls share the one object",
    "Bare except": "it also catches Ctrl-C and sys.exit()",
    "eval or exec": "it runs whatever the string holds",
    "Tangled function": f"over {MAX_BRANCHES} branches are hard to test",
    "Star import": "readers cannot tell where a name comes from",
}
BRANCHES = (ast.If, ast.IfExp, ast.For, ast.While, ast.ExceptHandler, ast.BoolOp, ast.match_case)
FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)
COUNTS = ("files", "lines", "functions")
# Changing the checks makes all work new, too.
OWN_DIGEST = hashlib.sha256(Path(__file__).read_bytes()).hexdigest()
# On some Python 3.11 releases, two threads in ast.parse can break each other.
PARSING = threading.Lock()

console = Console(highlight=False, markup=False, emoji=False, soft_wrap=True)


def check(node: ast.AST) -> Iterator[tuple[str, int, str]]:
    """Each rule that the node breaks, with the line and a remark."""
    match node:
        case ast.ExceptHandler(type=None):
            yield "Bare except", node.lineno, ""
        case ast.Call(func=ast.Name(id="eval" | "exec")):
            yield "eval or exec", node.lineno, ""
        case ast.ImportFrom(names=[ast.alias(name="*")]):
            yield "Star import", node.lineno, ""
        case ast.FunctionDef() | ast.AsyncFunctionDef():
            for default in (*node.args.defaults, *node.args.kw_defaults):
                if isinstance(default, ast.List | ast.Dict | ast.Set):
                    yield "Mutable default", default.lineno, ""
            branches = sum(isinstance(inner, BRANCHES) for inner in ast.walk(node))
            if branches > MAX_BRANCHES:
                yield "Tangled function", node.lineno, f"{branches} branches"


def review_file(run: Run) -> dict[str, Any]:
    problem, source = run.args["problem"], run.args["source"]
    lines = source.split("\n")
    nodes: list[ast.AST] = []
    found = [("Not readable as Python", 1, problem)] if problem else []
    try:
        with PARSING:
            nodes = list(ast.walk(ast.parse(source)))
    except SyntaxError as error:
        found = [("Not readable as Python", min(error.lineno or 1, len(lines)), error.msg)]
    except (ValueError, RecursionError, MemoryError) as error:
        found = [("Not readable as Python", 1, repr(error))]
    found += [finding for node in nodes for finding in check(node)]
    return {
        "files": 1,
        "lines": len(source.splitlines()),
        "functions": sum(isinstance(node, FUNCTIONS) for node in nodes),
        "findings": [
            [rule, f"{run.args['name']}:{line}", lines[line - 1].strip()[:200], remark]
            for rule, line, remark in sorted(found)
        ],
    }


def add_up(run: Run) -> dict[str, Any]:
    parts = list(run.inputs.values())
    totals = {count: sum(part[count] for part in parts) for count in COUNTS}
    findings = [finding for part in parts for finding in part["findings"]]
    return {"name": run.args["name"], **totals, "findings": findings}


def write_report(run: Run) -> dict[str, Any]:
    return {"packages": list(run.inputs.values()), "total": add_up(run)}


def plan(folder: Path) -> list[Work]:
    """The files, then the packages, then the report."""
    files: list[Work] = []
    packages: dict[Path, list[str]] = defaultdict(list)
    for path in sorted(folder.rglob("*.py")):
        hidden = any(part.startswith(".") for part in path.relative_to(folder).parts)
        if path.is_file() and not hidden:
            inside = path.relative_to(folder.parent)
            files.append(work("review_file", "Review", inside, [], **read(path)))
            packages[inside.parent].append(files[-1].work_id)
    joins = [work("add_up", "Add up", name, packages[name]) for name in sorted(packages)]
    report = work("write_report", "Write the", Path("report"), [join.work_id for join in joins])
    return [*files, *joins, report] if files else []


def read(path: Path) -> dict[str, str]:
    """The source goes into the log, so a run sees the very text that its id stands for."""
    try:
        if path.stat().st_size > MAX_FILE_BYTES:
            raise ValueError(f"it has over {MAX_FILE_BYTES:,} bytes")
        source = importlib.util.decode_source(path.read_bytes())
        source.encode()  # The log stores UTF-8, which has no lone surrogates.
    except (OSError, SyntaxError, ValueError, LookupError) as error:
        return {"source": "", "problem": printable(str(error))}
    return {"source": source, "problem": ""}


def work(agent: str, verb: str, path: Path, after: list[str], **args: str) -> Work:
    name = printable(path.as_posix())
    digest = hashlib.sha256(ascii((OWN_DIGEST, agent, path.parts, after, args)).encode())
    work_id = f"{name[-200:]}@{digest.hexdigest()[:8]}"
    return Work(work_id, agent, f"{verb} {name}", {"name": name, **args}, after)


def printable(text: str) -> str:
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def drive(graph: Graph, works: list[Work]) -> None:
    before = graph.view()
    done = {row.work_id for row in before.readiness.work if row.state == "completed"}
    to_do = {item.work_id for item in works} - done
    files = [item.work_id for item in works if item.agent == "review_file"]
    new = len(to_do.intersection(files))
    console.print(f"Files: {len(files) - new} already reviewed, {new} to review.")

    columns = (*Progress.get_default_columns()[:2], MofNCompleteColumn())
    bar = Progress(*columns, console=console, transient=True)
    task = bar.add_task("Reviewing", total=len(works), completed=len(works) - len(to_do))

    def follow() -> None:
        for event in events:
            if event.kind == "completed" and event.work_id in to_do:
                bar.advance(task)

    with bar, graph.subscribe(after=before.position) as events:
        threading.Thread(target=follow, daemon=True).start()
        graph.schedule_update(add_work=works, by="examples/review.py")  # Known work is dropped.
        graph.reconcile_and_wait()


def show(report: dict[str, Any], limit: int | None) -> None:
    table = Table("Package", box=box.SIMPLE_HEAD)
    for heading in (*COUNTS, "findings"):
        table.add_column(heading.title(), justify="right")
    for row in (*report["packages"], {**report["total"], "name": "Total"}):
        numbers = (*(row[count] for count in COUNTS), len(row["findings"]))
        table.add_row(Text(row["name"]), *(f"{number:,}" for number in numbers))
    table.rows[-1].style = "bold"
    console.print(table, soft_wrap=False)
    for rule, why in RULES.items():
        found = [finding[1:] for finding in report["total"]["findings"] if finding[0] == rule]
        if found:
            console.print(Text.assemble((f"{rule} ({len(found)})", "bold yellow"), f": {why}"))
            for place, code, remark in found[:limit]:
                note = (f"  ({printable(remark)})" if remark else "", "dim")
                console.print(Text.assemble("  ", (place, "cyan"), "  ", printable(code), note))
            if limit and len(found) > limit:
                console.print(f"  and {len(found) - limit} more, which --all lists", style="dim")
            console.print()


def suggest(log: Path, report_id: str) -> None:
    # The command's full path, since the virtual environment need not be active.
    command = str(Path(sysconfig.get_path("scripts"), "graphfold"))
    place = str(log.absolute())
    console.print(f"The log is in {printable(place)}. Try:")
    for arguments in (
        ["status", place],
        ["why", place, "--graph", "review", report_id],
        ["report", place, "--graph", "review", "-o", f"{place}/review.html"],
    ):
        console.print(f"  {shlex.join([command, *arguments])}", style="bold")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    standard = Path(sysconfig.get_path("stdlib"), "xml")
    parser.add_argument("folder", nargs="?", type=Path, default=standard, help="default: xml")
    parser.add_argument("--log", type=Path, default="review-log", help="default: %(default)s")
    parser.add_argument("--all", action="store_true", help="list every finding")
    options = parser.parse_args()
    folder = options.folder.resolve()
    if not folder.is_dir():
        parser.error(f"{printable(str(folder))} is not a folder")
    works = plan(folder)
    if not works:
        console.print(f"There are no Python files in {printable(str(folder))}.")
        return
    console.print(f"Reviewing {printable(str(folder))}", style="bold")
    warnings.filterwarnings("ignore", module="<unknown>")  # The parser's, about reviewed code.
    agents = {"review_file": review_file, "add_up": add_up, "write_report": write_report}
    with System(options.log, agents=agents, max_concurrency=4) as system:
        graph = system.graph("review")
        drive(graph, works)
        report = graph.output(works[-1].work_id)
    show(report, None if options.all else SHOWN_PER_RULE)
    suggest(options.log, works[-1].work_id)


if __name__ == "__main__":
    try:
        main()
    except GraphError as error:
        sys.exit(f"review: {error}")
    except KeyboardInterrupt:
        console.print("\nInterrupted. Finished work is in the log: run this again to resume.")
        sys.exit(130)
