"""The files of docs/hosts.md, under the real programs. Django has test_django_setup.py."""

import os
import re
import signal
import socket
import sys
import time
from contextlib import contextmanager

import httpx
import pytest
from jupyter_client import KernelManager
from support import PATIENCE
from support.hosting import REPOSITORY

from graphfold.actors import connect

GUIDE = (REPOSITORY / "docs" / "hosts.md").read_text(encoding="utf-8")
FILES = {name: code for code, name in re.findall(r"```python\n(# (\S+)\n.*?)```", GUIDE, re.S)}
WEB = """
import os, service

def app(environ, start_response):
    start_response("200 OK", [])
    greeting = service.system.start(service.greet, environ["QUERY_STRING"]).result()
    return [f"{greeting} {os.getpid()} {service.system.is_leader}".encode()]
"""
CELERY_CONFIG = """
broker_url = "filesystem://"
broker_transport_options = dict(data_folder_in="queue", data_folder_out="queue")
broker_transport_options["polling_interval"] = 0.05
result_backend = "file://results"
worker_enable_remote_control = False
"""
SENDER = """
import tasks
for _ in range(2):
    (sent := tasks.greet.apply_async(["Ann"], task_id="twice")).get(interval=0.05)
    print(sent.result)
    sent.forget()
"""


@pytest.fixture(autouse=True)
def files(tmp_path):
    for name, code in {**FILES, "web.py": WEB, "celeryconfig.py": CELERY_CONFIG}.items():
        (tmp_path / name).write_text(code, encoding="utf-8")


@contextmanager
def until_sigterm(host):
    """Unlike a kill, it ends the workers too."""
    try:
        yield
    finally:
        host.process.terminate()
        status = host.wait()
    assert (status, "Traceback" in host.stderr) == (0, False), host.stderr


def test_every_script_is_run():
    assert [*FILES] == ["service.py", "gunicorn.conf.py", "tasks.py", "cell.py"]
    assert GUIDE.count("```python") == len(FILES) + 1


@pytest.mark.parametrize("options", [[], ["--preload"]])
def test_gunicorn_goes_on_when_the_leading_worker_is_killed(start_python, tmp_path, options):
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    options = [*options, "--bind", address, "--workers", 2, "--no-control-socket"]
    host = start_python("-m", "gunicorn", *options, "web:app")

    def ask_the_leader():
        deadline = time.monotonic() + PATIENCE
        while time.monotonic() < deadline:
            assert host.process.poll() is None, host.stderr
            try:
                *greeting, pid, is_leader = http.get("/?Ann").text.split()
            except httpx.TransportError:
                time.sleep(0.05)
                continue
            assert greeting == ["Hello,", "Ann"]
            if is_leader == "True":
                return int(pid)
        raise AssertionError(host.stderr)

    http = httpx.Client(base_url=f"http://{address}", timeout=PATIENCE, trust_env=False)
    with until_sigterm(host), http:
        os.kill(first := ask_the_leader(), signal.SIGKILL)
        assert ask_the_leader() != first


@pytest.mark.parametrize("pool", ["prefork", "threads"])
def test_a_celery_task_that_comes_twice_starts_one_run(start_python, tmp_path, pool):
    for folder in ("queue", "results"):
        (tmp_path / folder).mkdir()
    if pool == "threads":
        code = FILES["tasks.py"].replace("process_init", "ready").replace("_process", "")
        (tmp_path / "tasks.py").write_text(code, encoding="utf-8")
    options = ["--pool", pool, "--concurrency", 2, "--without-mingle", "--without-gossip"]
    with until_sigterm(start_python("-m", "celery", "-A", "tasks", "worker", *options)):
        assert start_python("-c", SENDER).output() == "Hello, Ann\n" * 2
    with connect(tmp_path / "state") as client:
        assert [(each.id, each.state) for each in client.find().items] == [("twice", "completed")]


def test_a_notebooks_cell_can_be_run_again(tmp_path, monkeypatch):
    for name in ("IPYTHONDIR", "JUPYTER_RUNTIME_DIR", "JUPYTER_DATA_DIR"):
        monkeypatch.setenv(name, str(tmp_path / "jupyter"))
    manager = KernelManager(ip="127.0.0.1")
    manager.kernel_spec.argv[0] = sys.executable
    manager.start_kernel(cwd=tmp_path)
    client = manager.client()

    def run(code):
        seen = []
        reply = client.execute_interactive(code, timeout=PATIENCE, output_hook=seen.append)
        printed = "".join(each["content"].get("text", "") for each in seen)
        return reply["content"].get("evalue", printed)

    try:
        client.start_channels()
        client.wait_for_ready(PATIENCE)
        assert [run(FILES["cell.py"]) for _ in range(2)] == ["Hello, Ann\n"] * 2
        assert "Close that one first" in run("await AsyncSystem('state', [greet]).open()")
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)
