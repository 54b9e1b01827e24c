// The side panel with no item chosen: the whole graph at the position, or what a search found.

/** Newest first. `total` counts those that the page leaves out too. */
function notableSection(category, title, lines, total = lines.length, length = undefined) {
  const missing = total - lines.length;
  const leftOut =
    missing > 0 &&
    html("p", "cut", `${count(missing)} left out. All events: `, command(data.eventsCommand));
  const list = lineList(category, [...lines].reverse(), { withWork: true, length });
  return total > 0 && section(category, `${title} · ${count(total)}`, leftOut, list);
}

const notableSoFar = (category) => soFar(notable).filter((line) => line.category === category);

function graphSummary() {
  const row = current(graphRows);
  const present = works.filter(rowOf);
  const isUrgent = (work) =>
    ["failed", "decision"].includes(lookOf(work)) && !repeatsItsItems(work);
  const notDrawn = Object.values(row.leftOut).reduce((sum, number) => sum + number, 0);
  const FIRST = 4;
  return [
    heading(`At position ${count(view.position)}`),
    facts([
      ["Time", moment(stops[view.stop].time)],
      ["Began", `${duration(stops[view.stop].time - stops[0].time)} earlier`],
      ["Work", plural(present.length + notDrawn, "item")],
      ["Graph", row.decision],
      ["Supervisor", row.supervisor],
      ["Usage", row.usage],
    ]),
    present.length === 0 && aside("Work appears once its whole update is committed."),
    listSection(
      "urgent",
      "Failed, or needs a person",
      present.filter(isUrgent).map((work) => [work]),
      (row.leftOut.failed ?? 0) + (row.leftOut.decision ?? 0),
      FIRST,
    ),
    notableSection(
      "decisions",
      "Decisions",
      notableSoFar("decisions"),
      row.counts.decisions ?? 0,
      FIRST,
    ),
    notableSection(
      "failures",
      "Failures",
      notableSoFar("failures"),
      row.counts.failures ?? 0,
      FIRST,
    ),
    notableSection("turns", "Supervisor", notableSoFar("turns"), row.counts.turns ?? 0, FIRST),
    section(
      "help",
      "Reading this page",
      html("p", "", "Choose an item or a bar for its details. The slider goes back in time."),
      html("p", "", "Scroll or pinch to zoom and drag to pan, in the graph and in the timeline."),
      html("p", "", "Steps lie under the attempts. With an item chosen, only its own do."),
      html("p", "", "A dashed red outline marks work that had a failure before."),
      html("p", "", "A grey frame holds items that share edges. Choose one to see its neighbours."),
    ),
    section(
      "source",
      "Source",
      aside(`The log at position ${count(data.log.position)}, with this head:`),
      html("pre", "", data.log.head),
    ),
  ];
}

function leftOutMatches() {
  const isMatch = ({ id, position }) => position <= view.position && hasQuery(id);
  const found = view.needle ? leftOutWork.filter(isMatch) : [];
  const draw = ({ id }) => keyed(id, workButton(id, "", isolated(id)));
  const { rows, more } = someOf("left-out", found, draw);
  const title = `In the graph, but left out of this page · ${count(found.length)}`;
  const { unnamed } = data.leftOut;
  return [
    found.length > 0 && section("left-out", title, html("div", "works", ...rows, more)),
    view.needle && unnamed > 0 && aside(`${plural(unnamed, "left-out item")} cannot be searched.`),
  ];
}

function searchResults() {
  const row = current(graphRows);
  const lineMatches = (line) => !view.needle || hasQuery(line.title) || lineHasQuery(line);
  if (CATEGORIES.has(view.filter)) {
    const lines = notableSoFar(view.filter).filter(lineMatches);
    const total = view.needle ? lines.length : (row.counts[view.filter] ?? 0);
    const list = notableSection(view.filter, "Newest first", lines, total);
    return [
      heading(`Found ${plural(total, view.filter === "decisions" ? "decision" : "failure")}`),
      list,
    ];
  }
  const stepIn = (work) =>
    view.needle && soFar(work.lines).findLast((line) => line.step && lineHasQuery(line));
  const entries = [...view.matches].map((work) => [work, stepIn(work)?.title ?? work.agent]);
  const lines = view.filter ? [] : soFar(notable).filter(lineMatches);
  const found = plural(entries.length, "item");
  return [
    heading(`Found ${found}${lines.length ? ` and ${plural(lines.length, "event")}` : ""}`),
    workList("matches", entries, view.needle ? 0 : row.leftOut[view.filter]),
    ...leftOutMatches(),
    notableSection("events", "Events", lines),
  ];
}
