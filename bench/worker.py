"""Runs one probe in this process: `python -m bench.worker PROBE DIRECTORY ARGUMENTS_JSON`."""

import json
import sys
from contextlib import redirect_stdout
from pathlib import Path
from pkgutil import resolve_name

from graphfold.eventlog import GraphError

from .checks import BenchError


def main(probe: str, directory: str, arguments: str) -> None:
    # Standard output carries the figures, so whatever the probe prints must go elsewhere.
    with redirect_stdout(sys.stderr):
        try:
            figures = resolve_name(probe)(Path(directory), **json.loads(arguments))
        except (BenchError, GraphError) as error:
            sys.exit(str(error))
    print(json.dumps(figures))


if __name__ == "__main__":
    main(*sys.argv[1:])
