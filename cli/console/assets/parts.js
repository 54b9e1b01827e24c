// The pieces that all screens are made of.

const part = (id) => document.getElementById(id);
// The server's latest answer, but for its view.
let service = {};

// Why work waits: in a list, and as a heading. The first five need a person.
const REASONS = new Map([
  ["answer_required", ["Has a question", "Questions"]],
  ["approval_required", ["Needs approval", "Approvals"]],
  ["replay_confirm_required", ["Outcome unknown", "Unknown outcomes"]],
  ["path_changed", ["Path changed", "Changed paths"]],
  ["budget_exhausted", ["Budget spent", "Spent budgets"]],
  ["message_awaited", ["Waits for a message", "A message"]],
  ["not_due", ["Waits for a time", "A time"]],
  ["children_running", ["Waits for its children", "Their children"]],
  ["input_not_committed", ["Waits for an input", "An input"]],
  ["upstream_failed", ["An input failed", "An input that failed"]],
  ["activation_limit", ["Waits for a wake-up", "The next wake-up"]],
  ["operator_provision_unavailable", ["Has no operator", "An operator"]],
  ["graph_closed", ["Its graph is finished", "Nothing: the graph is finished"]],
]);
const FOR_PEOPLE = [...REASONS.keys()].slice(0, 5);
// Each state, with the report's look for it.
const STATES = new Map([
  ["running", "running"],
  ["waiting", "pending"],
  ["completed", "completed"],
  ["failed", "failed"],
  ["cancelled", "stopped"],
]);

const capital = (text) => text[0].toUpperCase() + text.slice(1);
const own = (text) => html("bdi", "", text);
const soft = (...children) => html("span", "soft", ...children);
const fill = (parent, ...children) => patch(parent, children.flat().filter(Boolean));
const inAddress = () => new URLSearchParams(location.search);

function address(path, choices) {
  const pairs = Array.isArray(choices) ? choices : Object.entries(choices);
  const query = String(new URLSearchParams(pairs.filter(([, value]) => value)));
  return query ? `${path}?${query}` : path;
}

const link = (href, className, ...children) =>
  withAttributes(html("a", className, ...children), { href });
const runLink = (id, className = "") => link(address("/run", { id }), className, own(id));
const labelAddress = (name, value) => address("/runs", { label: `${name}=${value}` });

function button(text, className, onclick) {
  const element = withAttributes(html("button", className, text), { type: "button" });
  return Object.assign(keyed(text, element), { onclick });
}

function input(attributes, tag = "input") {
  return withAttributes(html(tag, ""), { autocomplete: "off", ...attributes });
}

/** Options are [value, text]. */
function choice(attributes, options, chosen = options[0]?.[0]) {
  const element = input(attributes, "select");
  for (const [value, text] of options) element.add(new Option(visible(text), value));
  return Object.assign(element, { value: chosen });
}

const labelled = (text, control, hint) =>
  html("label", "field", html("span", "", text), control, hint && html("small", "", hint));

function stateBadge({ state, reason }) {
  const look = state === "waiting" && FOR_PEOPLE.includes(reason) ? "decision" : STATES.get(state);
  return html("span", `pill ${look}`, capital(state));
}

const chips = (labels) =>
  Object.entries(labels).map(([name, value]) =>
    link(labelAddress(name, value), "chip", soft(own(name)), " ", own(value)),
  );

function span(seconds) {
  if (seconds < 60) return `${Math.floor(seconds)} s`;
  const units = { d: 86400, h: 3600, min: 60 };
  const [unit, size] = Object.entries(units).find(([, size]) => seconds >= size);
  return `${count(Math.floor(seconds / size))} ${unit}`;
}

function when(time) {
  const ago = Date.now() / 1000 - time;
  const text =
    -5 < ago && ago < 60 ? "just now" : ago > 0 ? `${span(ago)} ago` : `in ${span(-ago)}`;
  return withAttributes(html("time", "", text), { title: moment(time) });
}

function amount(number) {
  const cents = { minimumFractionDigits: number % 1 ? 2 : 0, maximumFractionDigits: 2 };
  return number.toLocaleString("en", number < 0.1 ? { maximumSignificantDigits: 2 } : cents);
}

const amounts = (usage = {}) =>
  Object.entries(usage)
    .map(([name, number]) => `${amount(number)} ${name}`)
    .join(" · ");

const pageTitle = (text, ...rest) => html("div", "title", html("h1", "", text), ...rest);
const empty = (title, text) => html("div", "empty", html("b", "", title), html("p", "", text));

function box(title, extra, ...children) {
  const head = html("div", "box-head", html("h2", "", title), extra);
  return keyed(title, html("section", "box", head, ...children.flat()));
}

function gistOf({ state, reason, error }) {
  if (state === "failed") return error;
  return state === "waiting" && reason && (REASONS.get(reason)?.[0] ?? capital(reason));
}

let pointedAt = -Infinity;
addEventListener("pointermove", () => (pointedAt = performance.now()));

const isAimedAt = (list) =>
  list.contains(document.activeElement) ||
  (list.matches(":hover") && performance.now() - pointedAt < 3000);

/** Whether moving what is in the list would disturb the reader. */
function isInUse(list) {
  const hasText = list.querySelector("[data-typed]") !== null;
  return scrollY > 0 || part("dialog").open || hasText || isAimedAt(list);
}

/** While the list is in use, its items keep their places: new ones come last, and none goes. */
function steady(shown, items, keyOf, inUse) {
  if (!inUse) return items;
  const fresh = new Map(items.map((item) => [keyOf(item), item]));
  const kept = shown.map((item) => fresh.get(keyOf(item)) ?? { ...item, isGone: true });
  const known = new Set(shown.map(keyOf));
  return [...kept, ...items.filter((item) => !known.has(keyOf(item)))];
}
