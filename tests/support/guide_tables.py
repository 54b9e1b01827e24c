"""The tables in an agent library's guide, and what each row of them must do."""

import re

import pytest
from support.hosting import REPOSITORY, drive


def table_tests(page, durable, refused, ways):
    """Tests of a case for each row. Its module has the `desk`, and `ways` to run an agent."""

    class Tests:
        @pytest.mark.parametrize("way", ways)
        @pytest.mark.parametrize("case", durable.values())
        def test_it_is_durable(self, desk, case, way):
            case(desk, way)

        @pytest.mark.parametrize("case", refused.values())
        def test_it_is_refused_before_any_effect(self, desk, case):
            error, remedy = case(desk)
            assert remedy in error
            assert (desk.trace, desk.chat.requests) == ([], [])

        def test_it_has_these_rows(self):
            assert rows_of(page, "What is durable") == list(durable)
            assert rows_of(page, "What is refused") == list(refused)

    return Tests


def rows_of(page, heading):
    """The first cell of each row in the table under a heading."""
    text = (REPOSITORY / "docs" / "integrations" / f"{page}.md").read_text(encoding="utf-8")
    section = text.partition(f"\n## {heading}\n")[2].partition("\n## ")[0]
    return re.findall(r"^\| (.*?) \|", section, re.MULTILINE)[1:]


def replayed(start, function):
    """Approves all that it asks, and then makes it run from the top once more.

    Gives what it returned both times, and the tools that were asked about.
    """
    outputs, asked = [], []

    async def agent(run):
        outputs.append(await function())
        await run.aio.wait("again")

    graph = start(agent)
    while questions := graph.questions():
        asked += [questions[0].ask["tool"]] if questions[0].name != "again" else []
        graph.send("w", questions[0].name, True)
        drive(graph)
    assert graph.work("w").state == "completed", graph.work("w").error or graph.work("w").deferred
    first, second = outputs
    assert first == second
    return first, asked, graph
