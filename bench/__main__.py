"""The command line: `python -m bench [MEASURE ...]`."""

import tempfile
import time
from pathlib import Path
from typing import Annotated

import msgspec
import typer
from rich.console import Console

from .chart import draw_chart
from .checks import BenchError
from .machine import describe_hardware, describe_versions
from .markdown import write_machine, write_section
from .measures import GROUPS, MEASURES, WITH_OPTION, choose
from .peers import installed_peers
from .results import Report
from .runner import Runner
from .settings import FULL, TINY, Settings
from .table import print_facts, print_section

CHOICES = f"{', '.join(MEASURES)}; or the groups {', '.join(GROUPS)}"

app = typer.Typer(add_completion=False, pretty_exceptions_enable=False)


def _folder_option(help_text: str) -> typer.models.OptionInfo:
    return typer.Option(exists=True, file_okay=False, resolve_path=True, help=help_text)


@app.command()
def main(
    measures: Annotated[
        list[str] | None, typer.Argument(help=f"By default `standard`. Choose from {CHOICES}.")
    ] = None,
    log: Annotated[Path | None, _folder_option("Fold this log of yours.")] = None,
    workflows: Annotated[
        Path | None, _folder_option("*.jsonl workflows, a task a line: id, parents, seconds.")
    ] = None,
    against: Annotated[
        Path | None,
        typer.Option(
            exists=True,
            dir_okay=False,
            metavar="PYTHON",
            help="Take turns with the checkout that this interpreter has installed.",
        ),
    ] = None,
    peers: Annotated[bool, typer.Option(help="Also measure the peers that are installed.")] = True,
    tiny: Annotated[bool, typer.Option("--tiny", help="Only check that it all runs.")] = False,
    repeats: Annotated[int | None, typer.Option(ge=1, help="Runs behind each median.")] = None,
    as_json: Annotated[
        bool, typer.Option("--json", help="Print JSON; tables go to stderr.")
    ] = False,
    chart: Annotated[Path | None, typer.Option(dir_okay=False, help="Write an SVG chart.")] = None,
    markdown: Annotated[
        Path | None,
        typer.Option(dir_okay=False, help="Replace each measure's table in this page, or add it."),
    ] = None,
    scratch: Annotated[
        # The system's temporary folder is often in memory, where a sync costs nothing.
        Path, _folder_option("A folder on the disk to measure. It is left as it was.")
    ] = Path(),
) -> None:
    """Measure graphfold beside its peers. A missed target is reported and is not an error."""
    sizes = TINY if tiny else FULL
    if repeats is not None:
        sizes = msgspec.structs.replace(sizes, repeats=repeats, long_repeats=repeats)
    settings = Settings(
        sizes=sizes,
        peers=installed_peers() if peers else frozenset(),
        log=log,
        workflows=workflows,
        # Not resolved, since a virtual environment's interpreter is a link out of it.
        against=against and against.absolute(),
    )
    names = choose(measures or (), settings)
    _check_call(names, settings, [chart, markdown])

    with tempfile.TemporaryDirectory(prefix=".bench-", dir=scratch) as folder:
        report = _measure(names, settings, Path(folder), Console(stderr=as_json), markdown)
    if as_json:
        typer.echo(msgspec.json.format(msgspec.json.encode(report)).decode())
    if chart is not None:
        chart.write_text(draw_chart(report), encoding="utf-8")
    if len(report.measures) < len(names):
        raise typer.Exit(1)


def _check_call(names: list[str], settings: Settings, outputs: list[Path | None]) -> None:
    """Refuse now what would otherwise fail minutes into the run."""
    for name in names:
        if name not in MEASURES:
            raise typer.BadParameter(f"{name!r} is no measure. Choose from {CHOICES}.")
        if name in WITH_OPTION and getattr(settings, name) is None:
            raise typer.BadParameter(f"the measure `{name}` needs --{name}.")
    for output in outputs:
        if output is not None and not output.parent.is_dir():
            raise typer.BadParameter(f"the folder {output.parent} does not exist.")


def _measure(
    names: list[str], settings: Settings, scratch: Path, console: Console, page: Path | None
) -> Report:
    """A measure that fails is left out of the report, and the others still run."""
    report = Report(
        settings.sizes, describe_hardware(scratch), describe_versions(settings.peers), {}
    )
    print_facts(console, report.hardware)
    print_facts(console, report.versions)
    runner = Runner(scratch)
    for name in names:
        started = time.perf_counter()
        try:
            section = report.measures[name] = MEASURES[name](runner, settings)
        except BenchError as error:
            typer.echo(f"error in {name}: {error}", err=True)
            continue
        print_section(console, section)
        console.print(f"{name} took {time.perf_counter() - started:.0f} s", style="dim")
        if page is not None:
            write_section(page, name, section)
            write_machine(page, report)
    return report


if __name__ == "__main__":
    app(prog_name="python -m bench")
