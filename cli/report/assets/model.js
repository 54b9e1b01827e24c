// The page's data, and look-ups by log position. No rule about states lives in the scripts.

/** The rows of a kind of table, with the field names that the page gives for it. */
function table(kind, rows) {
  const names = data.fields[kind];
  return rows.map((values) => Object.fromEntries(names.map((name, i) => [name, values[i]])));
}

let stops, graphRows, attempts, texts, notable, leftOutWork, works, workById, units;

function loadLines(rows, fates = {}) {
  const opened = new Map();
  return table("Line", rows).map((line) => {
    const step = line.step && table("StepFacts", [line.step])[0];
    if (line.kind === "wait_opened") opened.set(step.name, line.time);
    else if (step && ["answered", "became_due"].includes(line.kind) && opened.has(step.name)) {
      step.waited = line.time - opened.get(step.name);
      opened.delete(step.name);
    }
    const own = (fates[line.position] ?? []).map(([position, fate]) => ({ position, fate }));
    return { ...line, step, fates: step ? own : [] };
  });
}

function loadData() {
  stops = table("SliderStop", data.stops);
  graphRows = table("GraphRow", data.graphRows);
  attempts = table("Bar", data.attempts);
  texts = table("Text", data.texts);
  notable = loadLines(data.notable);
  leftOutWork = table("LeftOutWork", data.leftOut.work);
  const boxes = table("Box", data.drawing.boxes);
  works = data.work.map((work, number) => ({
    ...work,
    number,
    rows: work.rows.map((rows) => table("Row", rows)),
    versions: table("Version", work.versions),
    runs: table("RunTexts", work.runs).map((run) => ({
      ...run,
      inputs: table("InputText", run.inputs),
    })),
    lines: loadLines(work.lines, work.fates),
    box: boxes[number],
    label: data.drawing.labels[number],
    links: table("Dependency", data.drawing.links[number]),
    moreLinks: data.drawing.moreLinks[number],
    uses: [],
    items: [],
  }));
  workById = new Map(works.map((work) => [work.id, work]));
  for (const work of works) {
    const failure = work.lines.find((line) => line.category === "failures");
    work.firstFailure = failure?.position ?? Infinity;
    for (const link of work.links) works[link.source].uses.push({ ...link, target: work.number });
    if (work.group !== null) workById.get(work.group).items.push(work);
  }
  units = table("PlacedUnit", data.drawing.units);
  for (const unit of units) {
    unit.notDrawn = table("NotDrawn", unit.notDrawn);
    for (const member of [unit.owner, ...unit.cells]) if (member !== null) works[member].unit = unit;
  }
}

// What the reader has chosen. `workId` may name work that is not drawn, and then `selected` is
// null. `filter` is a look or a category of events. `matches` is null unless work is picked out.
// `asked` is the position that was wanted, and `needle` the query as it is matched.
const view = {
  stop: 0,
  position: 0,
  asked: 0,
  workId: null,
  selected: null,
  query: "",
  needle: "",
  filter: null,
  matches: null,
};

const LOOKS = new Map([
  ["pending", ["○", "pending"]],
  ["decision", ["?", "needs a person"]],
  ["running", ["▸", "running"]],
  ["completed", ["✓", "completed"]],
  ["failed", ["✕", "failed"]],
  ["skipped", ["»", "skipped"]],
  ["stopped", ["■", "stopped"]],
  ["superseded", ["↷", "superseded"]],
]);
const CATEGORIES = new Map([
  ["failures", "past failures"],
  ["decisions", "decisions"],
]);

/** The index of the last element whose key is at most `value`, or -1. */
function lastAtMost(list, value, key = (element) => element.position) {
  let low = 0;
  let high = list.length;
  while (low < high) {
    const middle = (low + high) >> 1;
    if (key(list[middle]) <= value) low = middle + 1;
    else high = middle;
  }
  return low - 1;
}

/** The element in force at the chosen position, and all elements up to it. */
const current = (list) => list[lastAtMost(list, view.position)];
const soFar = (list) => list.slice(0, lastAtMost(list, view.position) + 1);

const isSingleRun = () => data.run !== null && works.length === 1;
const rowOf = (work) => current(work.rows[current(graphRows).mode]);
const lookOf = (work) => rowOf(work)?.look ?? "absent";
const notDrawnIn = (unit) => current(unit.notDrawn)?.total ?? 0;
const timeAt = (position) => stops[Math.max(0, lastAtMost(stops, position))].time;
const isDropped = (line) => current(line.fates)?.fate === "dropped";
const holds = ({ since, until }) => since <= view.position && view.position < (until ?? Infinity);

/** `each` work is failed or running only because an item is, so it is not counted again. */
const repeatsItsItems = (work) => work.isGroup && data.statesFromItems.includes(lookOf(work));

const hasQuery = (text) => Boolean(text) && visible(text).toLowerCase().includes(view.needle);

function textHasQuery(number) {
  const text = texts[number];
  if (!text?.searched) return false;
  text.lowered ??= visible(`${text.start} ${text.end}`).toLowerCase();
  return text.lowered.includes(view.needle);
}

const lineHasQuery = (line) =>
  hasQuery(line.step?.name) || hasQuery(line.remark) || textHasQuery(line.text);

function workHasQuery(work) {
  return (
    [work.id, work.agent, work.askedBy, work.reason].some(hasQuery) ||
    textHasQuery(rowOf(work).error) ||
    soFar(work.lines).some((line) => (line.category || line.step) && lineHasQuery(line))
  );
}

function findMatches() {
  if (!view.needle && !view.filter) return null;
  const passesFilter = (work) =>
    CATEGORIES.has(view.filter)
      ? soFar(work.lines).some((line) => line.category === view.filter)
      : !view.filter || (lookOf(work) === view.filter && !repeatsItsItems(work));
  const isMatch = (work) =>
    rowOf(work) && passesFilter(work) && (!view.needle || workHasQuery(work));
  return new Set(works.filter(isMatch));
}
