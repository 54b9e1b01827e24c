import re

import pytest
from support.audit import cli
from support.hosting import REPOSITORY

from graphfold.actors.protocol import wire as protocol
from graphfold.actors.remote import link, server
from graphfold.eventlog import limits

GUIDE = (REPOSITORY / "docs" / "production.md").read_text(encoding="utf-8")
TABLE = GUIDE.partition("| `graphfold COMMAND LOG")[2].partition("\n\n")[0]
FORMS = [
    form for row in TABLE.splitlines()[2:] for form in re.findall("`(.+?)`", row.split("|")[1])
]


def test_the_first_script_prints_what_the_guide_says(start_python):
    code, printed = re.search(r"```python\n(.*?)```\n\n```text\n(.*?)```", GUIDE, re.S).groups()
    host = start_python("-c", code)
    assert (host.output(), host.stderr) == (printed, "")


@pytest.mark.parametrize("form", FORMS, ids=[form.split()[0] for form in FORMS])
def test_a_command_is_listed_with_its_own_options(form):
    common = {"--graph", "--by", "--reason", "--json", "--help", "--downstream"}
    if form.endswith(" [WORK]"):
        common |= set(re.findall(r"--[a-z]+", GUIDE.partition("- In place of")[2].split("\n- ")[0]))
    options = cli(form.split()[0], "--help").stdout.partition("Options:")[2]
    assert set(re.findall(r"--[a-z-]+", options)) - common == set(re.findall(r"--[a-z-]+", form))


def test_the_limits_are_the_codes():
    for value in (
        f"{protocol.MAX_REQUEST_BYTES >> 20} MiB",
        f"{protocol.MAX_ANSWER_BYTES >> 30} GiB",
        f"{limits.MAX_WORK_FILE_BYTES >> 20} MiB",
        link.MAX_LEADERS_TRIED,
        server.MAX_CLIENTS,
        server.MAX_OPEN_CALLS,
        f"{server.MAX_OPEN_WAITS:,}",
    ):
        assert f"| {value} |" in GUIDE
