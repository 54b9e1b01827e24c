// The page's data, and look-ups by log position. No rule about states lives in the scripts.

const byId = (id) => document.getElementById(id);
const data = JSON.parse(byId("data").textContent);
const named = (names) => (values) => Object.fromEntries(names.map((name, i) => [name, values[i]]));
const asRow = named([
  "position",
  "state",
  "phase",
  "attempts",
  "retryAt",
  "missing",
  "bad",
  "waitingFor",
]);
const asLink = named(["source", "kind", "since", "until"]);

const steps = data.steps.map(named(["position", "time", "kind", "work"]));
const standings = data.standings.map(named(["position", "closed", "limited", "paused"]));
const attempts = data.attempts.map(named(["work", "number", "begin", "end", "outcome"]));
const works = data.work.map((work, number) => ({
  ...work,
  number,
  isGroup: work.each !== null && work.key === null,
  rows: work.rows.map(asRow),
  entries: work.entries.map(named(["position", "kind", "remark", "attempt", "text"])),
  box: named(["x", "y", "width", "height"])(data.drawing.boxes[number]),
  label: data.drawing.labels[number],
  links: data.drawing.links[number].map(asLink),
  moreLinks: data.drawing.moreLinks[number],
  uses: [],
  items: [],
}));
const workById = new Map(works.map((work) => [work.id, work]));
for (const work of works) {
  for (const link of work.links) works[link.source].uses.push({ ...link, target: work.number });
  if (work.group !== null) workById.get(work.group).items.push(work);
}

// What the reader has chosen. `matches` is null unless a search or a state picks out some work.
const view = { step: 0, position: 0, selected: null, query: "", look: null, matches: null };

const LOOKS = new Map([
  ["pending", ["○", "pending"]],
  ["decision", ["?", "needs a decision"]],
  ["running", ["▸", "running"]],
  ["completed", ["✓", "completed"]],
  ["failed", ["✕", "failed"]],
  ["stopped", ["■", "stopped"]],
  ["superseded", ["↷", "superseded"]],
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

const rowOf = (work) => work.rows[lastAtMost(work.rows, view.position)];
const standingNow = () => standings[lastAtMost(standings, view.position)];
const timeAt = (position) => steps[Math.max(0, lastAtMost(steps, position))].time;
const holds = ({ since, until }) => since <= view.position && view.position < (until ?? Infinity);

function reasonOf(row) {
  const { closed, limited } = standingNow();
  return row.state === "pending" ? data.reasons[+closed][+limited][row.phase] : null;
}

/** The state, with pending work that waits for a person set apart. */
function lookOf(work) {
  const row = rowOf(work);
  if (!row) return "absent";
  const needsDecision = ["approval_required", "replay_confirm_required"].includes(reasonOf(row));
  return needsDecision ? "decision" : row.state;
}

/** Strings become text nodes, so nothing from the log is ever parsed as markup. */
function html(tag, className, ...children) {
  const element = document.createElement(tag);
  if (className) element.className = className;
  element.append(...children.filter((child) => child !== null && child !== false));
  return element;
}

function svg(tag, attributes, ...children) {
  const element = document.createElementNS(byId("graph").namespaceURI, tag);
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  element.append(...children);
  return element;
}

function setClass(element, className) {
  if (element.getAttribute("class") !== className) element.setAttribute("class", className);
}

const count = (number) => number.toLocaleString("en");
const plural = (number, noun) => `${count(number)} ${noun}${number === 1 ? "" : "s"}`;
const words = (name) => name.replaceAll("_", " ");
const clamp = (value, least, most) => Math.min(most, Math.max(least, value));

function moment(time) {
  const date = new Date(time * 1000);
  return isNaN(date) ? `${time} s` : date.toISOString().replace("T", " ").replace("Z", " UTC");
}

function duration(seconds, digits = 3) {
  const units = [
    ["d", 86400],
    ["h", 3600],
    ["min", 60],
    ["s", 1],
    ["ms", 0.001],
  ];
  const [unit, size] = units.find(([, size]) => seconds >= size) ?? units.at(-1);
  return `${Number((seconds / size).toPrecision(digits))} ${unit}`;
}

/** Calls `drag` with each move of a pressed pointer, or `click` if it hardly moved. */
function onPointer(element, { drag, click }) {
  let press = null;
  element.addEventListener("pointerdown", (event) => {
    if (event.button === 0) press = { x: event.clientX, y: event.clientY, target: event.target };
  });
  element.addEventListener("pointermove", (event) => {
    if (!event.buttons) press = null;
    if (!press) return;
    const [dx, dy] = [event.clientX - press.x, event.clientY - press.y];
    if (!press.moved && Math.hypot(dx, dy) < 4) return;
    element.setPointerCapture(event.pointerId);
    press = { x: event.clientX, y: event.clientY, moved: true };
    drag(dx, dy);
  });
  element.addEventListener("pointerup", (event) => {
    if (press && !press.moved) click(press.target, event);
    press = null;
  });
}

/** Calls `zoom` with a factor and the pointer's place in the element. */
function onWheel(element, zoom) {
  const turned = (event) => {
    event.preventDefault();
    const { left, top } = element.getBoundingClientRect();
    const pixels = event.deltaY * (event.deltaMode ? 30 : 1);
    zoom(
      Math.exp(-pixels / (event.ctrlKey ? 100 : 400)),
      event.clientX - left,
      event.clientY - top,
    );
  };
  element.addEventListener("wheel", turned, { passive: false });
}
