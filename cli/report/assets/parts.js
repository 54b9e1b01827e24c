// The pieces that the side panel is made of. A button names its action in a data attribute.

const MAX_LISTED = 50;
const LIST_ORDER = "failed decision running stopped pending superseded skipped completed".split(
  " ",
);
// The name of a list → how many rows it shows, once the reader has asked for more.
const listLengths = new Map();
// The name of a list → how many rows it had. While `keepsRows`, new ones push none out of sight.
const listTotals = new Map();
let keepsRows = false;

const aside = (...children) => html("p", "aside", ...children);
const isolated = (text) => html("bdi", "", text);
const badge = (look) => html("span", `badge ${look}`, LOOKS.get(look).join(" "));
const command = (text) => html("code", "command", text);

function heading(...children) {
  return withAttributes(html("h2", "", ...children), { tabindex: -1 });
}

function section(name, title, ...children) {
  return keyed(name, html("section", name, html("h3", "", title), ...children));
}

function positionButton(position, workId = null) {
  const button = html("button", "position", `#${position}`);
  if (workId !== null) button.dataset.select = workId;
  return withAttributes(button, { "data-position": position });
}

function workButton(workId, className, ...children) {
  return withAttributes(html("button", className, ...children), { "data-select": workId });
}

const workLink = (workId) => workButton(workId, "link", isolated(workId));

function facts(pairs) {
  const rows = pairs.filter(([, value]) => value);
  const cells = ([name, value]) => [html("dt", "", name), html("dd", "", value)];
  return html("dl", "", ...rows.flatMap(cells));
}

/** The first rows of a list, or its last, and a button that shows more. */
function someOf(name, elements, draw, length = MAX_LISTED, fromEnd = false) {
  const added = keepsRows ? elements.length - (listTotals.get(name) ?? Infinity) : 0;
  if (added > 0) listLengths.set(name, (listLengths.get(name) ?? length) + added);
  listTotals.set(name, elements.length);
  const shown = listLengths.get(name) ?? length;
  const rest = elements.length - shown;
  const label = fromEnd ? `${count(rest)} earlier` : `and ${count(rest)} more`;
  const more = rest > 0 && html("button", "more link", label);
  if (more) withAttributes(more, { "data-more": name, "data-length": shown + 4 * MAX_LISTED });
  return { rows: (fromEnd ? elements.slice(-shown) : elements.slice(0, shown)).map(draw), more };
}

/** A text from the log, under what it is, and under any cut with the command that has the rest. */
function textBox(number) {
  const { about, start, cut, end, rest } = texts[number];
  const notice = `${plural(cut, "character")} left out. All of it: `;
  return html(
    "div",
    "text",
    about && html("p", "about", about),
    cut > 0 && html("p", "cut", notice, command(data.commands[rest])),
    start && html("pre", "", start, cut > 0 && html("span", "gap", "…"), end),
  );
}

function textSection(name, title, number) {
  return number !== null && section(name, title, textBox(number));
}

/** A text's first line, which opens to all of it. */
function foldedText(number, label = "") {
  const { about, start, quoted } = texts[number];
  const firstLine = start
    .trim()
    .slice(0, 200)
    .split("\n\n")[0]
    .replace(/\s*\n\s*/g, " ");
  const gist = quoted ? `"${firstLine}"` : firstLine;
  const summary = html("summary", "", label, isolated(firstLine ? gist : about));
  return html("details", "", summary, textBox(number));
}

/** Entries are [work, remark]. In a long list, what needs a look comes first. */
function workList(name, entries, notDrawn = 0, length = MAX_LISTED) {
  const rank = ([work]) => LIST_ORDER.indexOf(lookOf(work));
  const sorted = entries.length > 8 ? [...entries].sort((a, b) => rank(a) - rank(b)) : entries;
  const draw = ([work, remark]) => {
    const look = lookOf(work);
    const mark = html("span", "mark", LOOKS.get(look)[0]);
    const parts = [mark, isolated(work.id), remark && html("small", "", remark)];
    return keyed(work.id, workButton(work.id, look, ...parts));
  };
  const { rows, more } = someOf(name, sorted, draw, length);
  const leftOut = notDrawn > 0 && aside(`${count(notDrawn)} more are left out of this page.`);
  return html("div", "works", ...rows, more, leftOut);
}

function listSection(name, title, entries, notDrawn = 0, length = MAX_LISTED) {
  const total = entries.length + notDrawn;
  const list = workList(name, entries, notDrawn, length);
  return total > 0 && section(name, `${title} · ${count(total)}`, list);
}

/** How long a step took and on which try, how a call went, and whether a redo dropped it. */
function stepFacts(line) {
  const { took, waited, tries } = line.step;
  const { fate, position } = current(line.fates) ?? {};
  const ended = soFar(line.fates).findLast(({ fate }) => fate !== "dropped");
  const outcome = ended?.fate === "open" ? "waits for its children" : ended?.fate;
  const isOver = ended && ended.fate !== "open";
  const parts = [
    (isOver || fate !== "dropped") && outcome,
    isOver && `took ${duration(timeAt(ended.position) - line.time)}`,
    took !== null && `took ${duration(took)}`,
    waited !== undefined && `after ${duration(waited)}`,
    tries !== null && `try ${tries}`,
  ].filter(Boolean);
  return [
    parts.length > 0 && html("span", "figures", parts.join(" · ")),
    fate === "dropped" && html("span", "fate", "No longer counts: dropped at ", positionButton(position)),
  ];
}

function childList({ position, step: { children, called } }) {
  const drawn = children.map((number) => [works[number]]).filter(([work]) => rowOf(work));
  return called > 0 && workList(`call ${position}`, drawn, called - children.length, 5);
}

function changeList(changes) {
  const sides = ([field, old, now]) => [
    foldedText(old, `${field} was `),
    foldedText(now, `${field} became `),
  ];
  return changes.length > 0 && html("div", "changes", ...changes.flatMap(sides));
}

/** Events with their times. `textAbove` is a text that the panel already shows in full. */
function lineList(name, lines, { withWork = false, textAbove = null, length, fromEnd } = {}) {
  const draw = (line) => {
    const workId = withWork ? line.workId : null;
    const body = html(
      "div",
      "",
      workId !== null && workLink(workId),
      workId !== null && " ",
      html("b", line.category, line.title),
      line.remark && " ",
      line.remark && html("bdi", "remark", line.remark),
      ...(line.step ? stepFacts(line) : []),
      html("time", "", moment(line.time)),
      line.step && line.step.args !== null && foldedText(line.step.args, "called with "),
      line.text !== null && line.text !== textAbove && foldedText(line.text),
      line.step && childList(line),
      changeList(line.changes),
    );
    const button = positionButton(line.position, workId);
    const key = `${line.position} ${line.kind} ${line.workId}`;
    return keyed(key, html("li", isDropped(line) ? "dropped" : "", button, body));
  };
  const { rows, more } = someOf(name, lines, draw, length, fromEnd);
  const list = html("ol", "", ...rows);
  return html("div", "lines", ...(fromEnd ? [more, list] : [list, more]));
}
