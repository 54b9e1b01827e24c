"""The tutorial's files and commands, and the README's, run as they are printed."""

import os
import re
import subprocess
import sys
from pathlib import Path

from support import PATIENCE
from support.hosting import REPOSITORY

PAGES = [REPOSITORY / "README.md", *sorted((REPOSITORY / "docs").rglob("*.md"))]


def blocks(page, language):
    text = (REPOSITORY / page).read_text(encoding="utf-8")
    return re.findall(rf"```{language}\n(.*?)```", text, re.DOTALL)


def shell(command, folder):
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    return subprocess.run(
        command,
        shell=True,
        cwd=folder,
        env={**os.environ, "PATH": path},
        capture_output=True,
        text=True,
        timeout=PATIENCE,
    )


def test_each_command_of_the_tutorial_prints_what_it_shows(tmp_path):
    for code in blocks("docs/tutorial.md", "python"):
        (tmp_path / code.split()[1]).write_text(code, encoding="utf-8")
    session = "".join(blocks("docs/tutorial.md", "console"))
    commands = re.findall(r"^\$ (.*)\n((?:[^$].*\n)*)", session, re.MULTILINE)
    assert len(commands) == session.count("$ ") >= 10
    try:
        for command, shown in commands:
            done = shell(command, tmp_path)
            assert (done.returncode != 0) == command.endswith("crash"), done.stderr
            pattern = ".*".join(map(re.escape, re.split("…\n?", shown)))
            assert re.fullmatch(pattern, done.stdout, re.DOTALL), f"{command}\n{done.stdout}"
    except BaseException:
        shell(commands[-1][0], tmp_path)  # It ends the host.
        raise
    assert "half was usable" in (tmp_path / "report.html").read_text(encoding="utf-8")


def test_the_readme_runs_twice_and_its_commands_read_that_log(tmp_path):
    (tmp_path / "loop.py").write_text(*blocks("README.md", "python"), encoding="utf-8")
    for _ in range(2):
        done = shell("python loop.py", tmp_path)
        assert ([done.stdout], done.stderr) == (blocks("README.md", "text"), "")
    for command in blocks("README.md", "sh")[1].splitlines():
        ending = command.replace(" ui state", " ui state --help")  # It serves until it is stopped.
        assert shell(ending, tmp_path).returncode == 0, command


def test_every_link_between_pages_leads_somewhere():
    broken = []
    for page in PAGES:
        text = re.sub(r"```.*?```", "", page.read_text(encoding="utf-8"), flags=re.DOTALL)
        for name, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", text):
            target = page.parent / name if name else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append(f"{page.name}: {name}#{anchor}")
    assert broken == []


def anchors(page):
    titles = re.findall(r"^#+ (.*)", page.read_text(encoding="utf-8"), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles]
