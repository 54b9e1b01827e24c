"""The embedding script, run by a host that installed graphfold and has an `actors` of its own."""

import os
import shutil
import subprocess
import sys
import venv
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
PACKAGES = ["actors", "cli", "eventlog", "integrations", "projections"]
SOURCES = [*PACKAGES, "pyproject.toml", "README.md"]
# As text, so that no formatter changes it.
SCRIPT = ROOT / "tests" / "fixtures" / "embedding_script.txt"


def run(*command, cwd):
    # A git hook's variables would point these commands at the real repository.
    env = {k: v for k, v in os.environ.items() if not k.startswith(("GIT_", "PYTHONPATH"))}
    done = subprocess.run(command, cwd=cwd, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def shipped_files(package):
    files = (path for path in package.rglob("*") if path.suffix in (".py", ".html", ".css", ".js"))
    return {path.relative_to(package) for path in files}


def from_a_wheel(source):
    run(sys.executable, "-m", "build", "--no-isolation", "--skip-dependency-check", cwd=source)
    return next(source.glob("dist/*.whl"))


def from_a_git_url(source):
    run("git", "init", "--quiet", cwd=source)
    run("git", "add", ".", cwd=source)
    settings = ["user.name=test", "user.email=test@example.invalid", "commit.gpgsign=false"]
    options = [part for setting in settings for part in ("-c", setting)]
    run("git", *options, "commit", "--quiet", "--message=Copy", cwd=source)
    return f"git+{source.as_uri()}"


@pytest.mark.parametrize("package", [from_a_wheel, from_a_git_url])
def test_the_embedding_script_runs_and_runs_again(tmp_path, package):
    source, host, environment = (tmp_path / name for name in ("source", "host", "venv"))
    source.mkdir()
    for path in (ROOT / name for name in SOURCES):
        if path.is_dir():
            shutil.copytree(path, source / path.name, ignore=shutil.ignore_patterns("__pycache__"))
        else:
            shutil.copy(path, source)
    venv.create(environment, symlinks=True)
    python = environment / "bin" / "python"
    # It borrows pip and the dependencies, so no network is needed. A path in a .pth file does not
    # bring along that folder's own .pth files, so an editable graphfold stays out.
    (site_packages,) = environment.glob("lib/*/site-packages")
    (site_packages / "borrowed.pth").write_text(str(Path(pytest.__file__).parents[1]))
    offline = ["--no-index", "--no-deps", "--no-build-isolation", "--ignore-installed"]
    run(python, "-m", "pip", "install", *offline, package(source), cwd=tmp_path)
    shutil.rmtree(source)

    host.mkdir()
    (host / "actors.py").write_text("raise SystemExit('the actors of the host were imported')")
    shutil.copy(SCRIPT, host / "script.py")
    printed = "reconciled notes on tides notes on moons\n"
    events = [environment / "bin" / "graphfold", "events", "state", "--json"]
    assert run(python, "script.py", cwd=host) == printed
    history = run(*events, cwd=host)
    assert run(python, "script.py", cwd=host) == printed
    assert "notes on tides" in history
    assert run(*events, cwd=host) == history

    where = run(python, "-c", "import graphfold.actors as a; print(a.__file__)", cwd=host)
    assert Path(where.strip()).is_relative_to(site_packages)
    for name in PACKAGES:
        assert (site_packages / "graphfold" / name / "py.typed").exists()
        assert not (site_packages / name).exists()
        assert shipped_files(site_packages / "graphfold" / name) == shipped_files(ROOT / name)
