"""The command line: `python -m bench [MEASURE ...]`."""

import tempfile
from pathlib import Path
from typing import Annotated

import msgspec
import typer
from rich.console import Console

from .chart import draw_chart
from .checks import BenchError
from .machine import describe_hardware, describe_versions
from .measures import MEASURES, default_measures
from .peers import installed_peers
from .results import Report
from .runner import Runner
from .settings import FULL, TINY, Settings
from .table import print_facts, print_section

app = typer.Typer(add_completion=False, pretty_exceptions_enable=False)


def _folder_option(help_text: str) -> typer.models.OptionInfo:
    return typer.Option(exists=True, file_okay=False, resolve_path=True, help=help_text)


@app.command()
def main(
    measures: Annotated[
        list[str] | None, typer.Argument(help=f"Run only these, of: {', '.join(MEASURES)}.")
    ] = None,
    log: Annotated[Path | None, _folder_option("Have `fold` read this log of yours.")] = None,
    workflows: Annotated[
        Path | None, _folder_option("*.jsonl workflows, a task a line: id, parents, seconds.")
    ] = None,
    peers: Annotated[bool, typer.Option(help="Also measure the peers that are installed.")] = True,
    tiny: Annotated[bool, typer.Option("--tiny", help="Only check that it all runs.")] = False,
    repeats: Annotated[int | None, typer.Option(min=1, help="Runs behind each median.")] = None,
    as_json: Annotated[
        bool, typer.Option("--json", help="Print JSON; tables go to stderr.")
    ] = False,
    chart: Annotated[Path | None, typer.Option(dir_okay=False, help="Write an SVG chart.")] = None,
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
        sizes=sizes, peers=installed_peers() if peers else frozenset(), log=log, workflows=workflows
    )
    names = list(dict.fromkeys(measures or default_measures(settings)))
    _check_call(names, settings, chart)

    try:
        with tempfile.TemporaryDirectory(prefix=".bench-", dir=scratch) as folder:
            report = _measure(names, settings, Path(folder), Console(stderr=as_json))
    except BenchError as error:
        typer.echo(f"error: {error}", err=True)
        raise typer.Exit(1) from None
    if as_json:
        typer.echo(msgspec.json.format(msgspec.json.encode(report)).decode())
    if chart is not None:
        chart.write_text(draw_chart(report), encoding="utf-8")


def _check_call(names: list[str], settings: Settings, chart: Path | None) -> None:
    """Refuse now what would otherwise fail, or be ignored, minutes into the run."""
    for name in names:
        if name not in MEASURES:
            raise typer.BadParameter(f"{name!r} is no measure. Choose from {', '.join(MEASURES)}.")
    if settings.log is not None and "fold" not in names:
        raise typer.BadParameter("--log is for the measure `fold`.")
    if ("workflows" in names) != (settings.workflows is not None):
        raise typer.BadParameter("the measure `workflows` and --workflows DIR go together.")
    if chart is not None and not chart.parent.is_dir():
        raise typer.BadParameter(f"the chart's folder {chart.parent} does not exist.")


def _measure(names: list[str], settings: Settings, scratch: Path, console: Console) -> Report:
    report = Report(
        settings.sizes, describe_hardware(scratch), describe_versions(settings.peers), {}
    )
    print_facts(console, report.hardware)
    print_facts(console, report.versions)
    runner = Runner(scratch)
    for name in names:
        report.measures[name] = MEASURES[name](runner, settings)
        print_section(console, report.measures[name])
    return report


if __name__ == "__main__":
    app(prog_name="python -m bench")
