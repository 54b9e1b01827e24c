"""What holds without a cluster, and without Ray installed."""

import socket
import subprocess
import sys

import pytest
from cluster import loopback
from support import refused

from graphfold.actors import RayExecutor

WITHOUT_RAY = """
import sys
from graphfold.actors import RayExecutor
from graphfold.eventlog import GraphError

assert "ray" not in sys.modules
sys.modules["ray"] = None
try:
    RayExecutor({})
except GraphError as error:
    print(error.reason, error)
"""


def test_ray_is_imported_only_for_an_executor_and_its_absence_is_explained(tmp_path):
    printed = subprocess.check_output([sys.executable, "-c", WITHOUT_RAY], cwd=tmp_path, text=True)
    assert printed.startswith("ray_not_installed") and "`ray` extra" in printed


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"resources": {"typo": {}}}, "'typo'"),
        ({"resources": {"a": 2}}, "resources['a']"),
        ({"resources": {"a": {"max_retries": 3}}}, "'max_retries'"),
        ({"resources": []}, "resources"),
        ({"kill_after": -1}, "kill_after"),
    ],
)
def test_bad_options_are_refused_before_ray_is_touched(options, named, monkeypatch):
    monkeypatch.setitem(sys.modules, "graphfold.actors.executors.ray.cluster", None)
    with refused("invalid_argument", named):
        RayExecutor({"a": print}, **options)


def test_the_guard_wants_only_loopback_and_rays_settings(monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setattr(socket, "if_nameindex", lambda: [(1, "lo"), (2, "eth0")])
    for name in loopback.SETTINGS:
        monkeypatch.delenv(name, raising=False)
    with pytest.raises(loopback.NotIsolated, match=r"eth0.*USAGE_STATS.*bootstrap.*isolated\.sh"):
        loopback.require_isolation()

    for name, value in loopback.SETTINGS.items():
        monkeypatch.setenv(name, value)
    (tmp_path / "ray_bootstrap_config.yaml").write_text("{}")
    with pytest.raises(loopback.NotIsolated, match="eth0"):
        loopback.require_isolation()
    monkeypatch.setattr(socket, "if_nameindex", lambda: [(1, "lo")])
    loopback.require_isolation()
