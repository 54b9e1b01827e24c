// The side panel: what it shows, its buttons, and where the keyboard's focus goes.

function createPanel(navigate) {
  const panel = byId("panel");
  let shownBefore = null;

  function parts() {
    if (view.selected) return workDetails(view.selected);
    if (view.workId !== null) return leftOutDetails(view.workId);
    return view.matches ? searchResults() : graphSummary();
  }

  function skippedPosition() {
    const isSkipped = view.position < view.asked && view.stop < stops.length - 1;
    const text = `This page skips position ${view.asked}, so it shows ${view.position}.`;
    return isSkipped && data.leftOut.events > 0 && keyed("skipped", html("p", "cut", text));
  }

  function update(isNewData = false) {
    const focused = panel.contains(document.activeElement) ? document.activeElement : null;
    const closed = view.workId === null ? shownBefore : null;
    if (shownBefore !== view.workId) {
      listLengths.clear();
      panel.replaceChildren();
      panel.scrollTop = 0;
    }
    shownBefore = view.workId;
    keepsRows = isNewData && (focused !== null || panel.scrollTop > 0);
    patch(panel, [skippedPosition(), ...parts()].filter(Boolean));
    if (!focused || document.activeElement === focused) return;
    const buttons = [...panel.querySelectorAll("[data-select]")];
    const successor = buttons.find((button) => button.dataset.select === closed);
    const target = focused.isConnected ? focused : (successor ?? panel.querySelector("h2"));
    target.focus({ preventScroll: isNewData });
  }

  /** The focus goes to the new row that lies next to the old ones, which stay where they are. */
  function showMore(button) {
    const list = button.parentNode;
    const rows = () => [...list.querySelectorAll(":scope > [data-key], :scope > ol > li")];
    const [old, isAbove] = [new Set(rows()), list.firstChild === button];
    const mark = [...old].at(isAbove ? 0 : -1).lastChild;
    const top = mark.getBoundingClientRect().top;
    button.blur();
    listLengths.set(button.dataset.more, Number(button.dataset.length));
    update();
    const scroller = panel.scrollHeight > panel.clientHeight ? panel : window;
    scroller.scrollBy(0, mark.getBoundingClientRect().top - top);
    const row = rows()
      .filter((each) => !old.has(each))
      .at(isAbove ? -1 : 0);
    (row.querySelector("button") ?? row).focus({ preventScroll: true });
  }

  panel.addEventListener("click", (event) => {
    const button = event.target.closest("button");
    if (!button) return;
    const { select, position, close, more } = button.dataset;
    if (more !== undefined) return showMore(button);
    const workId = close === undefined ? (select ?? view.workId) : null;
    navigate(position === undefined ? { workId } : { workId, position: Number(position) });
  });

  return { update };
}
