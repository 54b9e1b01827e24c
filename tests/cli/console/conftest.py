import pytest
from support import PATIENCE
from support.browser import DESKTOP, browser  # noqa: F401
from support.console import ConsoleProcess, World


@pytest.fixture
def world():
    return World()


@pytest.fixture
def system(open_system, world):
    yield open_system(world.agents(), shared=True)
    world.may_go_on.set()


@pytest.fixture
def start_console(start_python, log_path):
    command = "-m", "graphfold.cli", "ui", log_path
    return lambda *options: ConsoleProcess(start_python(*command, *options))


@pytest.fixture
def console(system, start_console):
    return start_console()


@pytest.fixture
def visit(browser):  # noqa: F811
    """Opens a page. A script error, a CSP violation or a request elsewhere fails the test."""
    from playwright.sync_api import expect

    expect.set_options(timeout=PATIENCE * 1000)
    pages, problems = [], []

    def visit_(console, path="/", **options):
        page, own = browser.new_page(**DESKTOP | options), f"http://127.0.0.1:{console.port}/"
        pages.append(page)
        page.set_default_timeout(PATIENCE * 1000)
        page.on("pageerror", lambda error: problems.append(error))
        page.on("console", lambda said: "Policy" in said.text and problems.append(said.text))
        page.on(
            "request", lambda asked: asked.url.startswith((own, "data:")) or problems.append(asked)
        )
        page.goto(console.address(path))
        return page

    yield visit_
    for page in pages:
        page.close()
    assert problems == []
