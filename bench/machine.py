"""The hardware and versions behind the figures, with no path or host name."""

import os
import platform
import sqlite3
import statistics
import tempfile
import time
from collections.abc import Iterable
from pathlib import Path

from .peers import DISTRIBUTIONS, installed_version

OUR_DISTRIBUTIONS = ("graphfold", "lmdb", "msgspec", "pykka")
SYNCED_WRITES = 50


def describe_hardware(scratch: Path) -> dict[str, str | float]:
    hardware: dict[str, str | float] = {
        "system": f"{platform.system()} {platform.machine()}",
        "cpu": _cpu_model(),
        "cores": os.cpu_count() or 1,
        "fsync_ms": round(1000 * _seconds_per_synced_write(scratch), 3),
    }
    if hasattr(os, "sysconf"):
        memory_bytes = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
        hardware["memory_gib"] = round(memory_bytes / 2**30, 1)
    return hardware


def describe_versions(peers: Iterable[str]) -> dict[str, str]:
    names = [*OUR_DISTRIBUTIONS, *(name for peer in sorted(peers) for name in DISTRIBUTIONS[peer])]
    return {
        "python": platform.python_version(),
        "sqlite": sqlite3.sqlite_version,
        **{name: installed_version(name) or "unknown" for name in names},
    }


def _cpu_model() -> str:
    cpuinfo = Path("/proc/cpuinfo")
    for line in cpuinfo.read_text().splitlines() if cpuinfo.exists() else ():
        if line.startswith("model name"):
            return line.partition(":")[2].strip()
    return platform.processor() or "unknown"


def _seconds_per_synced_write(directory: Path) -> float:
    """This bounds every chain's rate, and is near zero on a file system that lives in memory."""
    seconds: list[float] = []
    with tempfile.TemporaryFile(dir=directory, buffering=0) as file:
        for _ in range(SYNCED_WRITES):
            started = time.perf_counter()
            file.write(bytes(4096))
            os.fsync(file.fileno())
            seconds.append(time.perf_counter() - started)
    return statistics.median(seconds)
