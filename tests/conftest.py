import gc
import os
import shutil
import textwrap

import pytest
from support.audit import write_sample
from support.chat_server import ChatServer
from support.contract import ManualExecutor
from support.hosting import Host

from graphfold.actors import ControlStore, System

# The OpenAI Agents SDK would send its traces out, and FastMCP would look for an update.
os.environ |= {"OPENAI_AGENTS_DISABLE_TRACING": "1", "FASTMCP_CHECK_FOR_UPDATES": "off"}


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Else the garbage collector would go through every imported library, again and again."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


@pytest.fixture
def log_path(tmp_path):
    return tmp_path / "log"


@pytest.fixture
def open_system(log_path):
    """Opens a System on `log_path`. Calling it again is a restart: the earlier one is closed."""
    opened = []

    def open_(agents=None, **options):
        if opened:
            opened[-1].close(grace=0)
        opened.append(System(log_path, agents=agents, **options))
        return opened[-1]

    yield open_
    if opened:
        opened[-1].close(grace=0)


@pytest.fixture
def open_store(log_path):
    """Opens a ControlStore on `log_path`. Calling it again closes the earlier one first."""
    opened = []

    def open_(**options):
        if opened:
            opened[-1].close()
        opened.append(ControlStore.open(log_path, **options))
        return opened[-1]

    yield open_
    if opened:
        opened[-1].close()


@pytest.fixture
def store(open_store):
    return open_store()


@pytest.fixture
def executor():
    return ManualExecutor()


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


@pytest.fixture(scope="session")
def sample(tmp_path_factory):
    """A log that tests only read."""
    path = tmp_path_factory.mktemp("sample") / "log"
    write_sample(path)
    return path


@pytest.fixture
def copy(sample, tmp_path):
    return shutil.copytree(sample, tmp_path / "copy")


@pytest.fixture
def chat(monkeypatch):
    """A scripted model's endpoint, which the openai package finds here and in child processes."""
    with ChatServer() as server:
        monkeypatch.setenv("OPENAI_BASE_URL", server.url)
        monkeypatch.setenv("OPENAI_API_KEY", "none")
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        yield server
