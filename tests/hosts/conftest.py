import textwrap

import pytest
from hosting import Host

PRELUDE = """\
import asyncio, os, signal, sys, threading, time
from graphfold.actors import *
LOG = sys.argv[1]
"""


@pytest.fixture
def start_python(tmp_path):
    """Starts Python in `tmp_path`. What is still running after the test is killed."""
    started = []

    def start(*arguments, env=None):
        started.append(Host(arguments, tmp_path, env))
        return started[-1]

    yield start
    for host in started:
        host.kill()


@pytest.fixture
def start_host(start_python, tmp_path, log_path):
    """Runs source code as a host process, with the public names imported and LOG set."""

    def start(source, *arguments):
        script = tmp_path / "host.py"
        script.write_text(PRELUDE + textwrap.dedent(source))
        return start_python(script, log_path, *arguments)

    return start
