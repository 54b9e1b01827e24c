"""Reports in a headless browser."""

import pytest
from support.browser import DESKTOP, PHONE, browser  # noqa: F401
from support.report import page_of, run_rich_graph
from support.steps_graph import run_steps_graph


@pytest.fixture
def show(browser, tmp_path):  # noqa: F811
    """Opens a log's report. A script error, a CSP violation or a request fails the test."""
    file = tmp_path / "report.html"
    pages, problems = [], []

    def show_(path, graph_id="g", address="", phone=False, **options):
        file.write_text(page_of(path, graph_id), encoding="utf-8")
        page = browser.new_page(**(PHONE if phone else DESKTOP) | options, offline=True)
        pages.append(page)
        page.set_default_timeout(60_000)
        page.on("pageerror", lambda error: problems.append(error))
        page.on("console", lambda message: problems.append(message.text))
        page.on("request", lambda asked: asked.url == file.as_uri() or problems.append(asked))
        page.goto(file.as_uri() + address)
        return page

    show_.problems = problems
    yield show_
    for page in pages:
        page.close()
    assert problems == []


@pytest.fixture(scope="module")
def rich_log(tmp_path_factory):
    path = tmp_path_factory.mktemp("rich") / "log"
    run_rich_graph(path)
    return path


@pytest.fixture(scope="module")
def steps(tmp_path_factory):
    path = tmp_path_factory.mktemp("steps") / "log"
    run_steps_graph(path)
    return path
