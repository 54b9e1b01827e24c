// The side panel: what it shows, its buttons, and where the keyboard's focus goes.

function createPanel(navigate) {
  const panel = byId("panel");
  let shownBefore = null;

  function parts() {
    if (view.selected) return workDetails(view.selected);
    if (view.workId !== null) return leftOutDetails(view.workId);
    return view.matches ? searchResults() : graphSummary();
  }

  function update() {
    const focused = panel.contains(document.activeElement) ? document.activeElement : null;
    const closed = view.workId === null ? shownBefore : null;
    if (shownBefore !== view.workId) {
      listLengths.clear();
      panel.replaceChildren();
    }
    shownBefore = view.workId;
    patch(panel, parts().filter(Boolean));
    if (!focused || document.activeElement === focused) return;
    const buttons = [...panel.querySelectorAll("[data-select]")];
    const successor = buttons.find((button) => button.dataset.select === closed);
    const target = focused.isConnected ? focused : (successor ?? panel.querySelector("h2"));
    target.focus();
  }

  panel.addEventListener("click", (event) => {
    const button = event.target.closest("button");
    if (!button) return;
    const { select, position, close, more, length } = button.dataset;
    if (more !== undefined) {
      listLengths.set(more, Number(length));
      return update();
    }
    const workId = close === undefined ? (select ?? view.workId) : null;
    navigate(position === undefined ? { workId } : { workId, position: Number(position) });
  });

  return { update };
}
