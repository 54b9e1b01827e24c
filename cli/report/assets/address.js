// The reader's choices in the page's address, so that a link and the Back button restore them.

function addressOfView() {
  const choices = { work: view.workId, at: view.position, find: view.query, only: view.filter };
  return `#${new URLSearchParams(Object.entries(choices).filter(([, value]) => value))}`;
}

function choicesInAddress() {
  const found = new URLSearchParams(location.hash.slice(1));
  const filter = found.get("only");
  return {
    workId: found.get("work") ?? (isSingleRun() && !location.hash ? works[0].id : null),
    position: Number(found.get("at")) || Infinity,
    query: found.get("find") ?? "",
    filter: LOOKS.has(filter) || CATEGORIES.has(filter) ? filter : null,
  };
}

/** A run of changes by one gesture, such as sliding or typing, makes one entry of the history. */
function createHistory(restore) {
  let lastGesture = null;
  let pending = null;

  function flush() {
    if (pending !== null && !mounted.signal.aborted) history.replaceState(null, "", pending);
    pending = null;
  }

  function remember(gesture) {
    const address = addressOfView();
    if (gesture && gesture === lastGesture) {
      // Browsers refuse a page that rewrites its address many times a second.
      if (pending === null) setTimeout(flush, 400);
      pending = address;
      return;
    }
    flush();
    lastGesture = gesture;
    if (address !== location.hash) history.pushState(null, "", address);
  }

  onWindow("popstate", () => {
    lastGesture = pending = null;
    restore(choicesInAddress());
  });
  return { remember };
}
