"""Ways to use a report that is open in a browser."""

DRAWN = """() => [...document.querySelectorAll('.work:not(.absent)')]
    .map((node) => [node.querySelector('title').textContent, node.classList[1]])"""
NUMBER = """(id) => JSON.parse(document.getElementById('data').textContent)
    .work.findIndex((work) => work.id === id)"""


def node(page, work_id):
    number = page.evaluate(NUMBER, work_id)
    return page.locator(f'[data-work="{number}"]')


def click_work(page, work_id):
    node(page, work_id).click(position={"x": 8, "y": 5})


def panel(page, part=""):
    return page.locator(f"#panel {part}").first.text_content()


def go_to(page, position):
    page.fill("#position", str(position))
    page.press("#position", "Enter")
