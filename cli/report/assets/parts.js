// The pieces that the side panel is made of. A button names its action in a data attribute.

const MAX_LISTED = 50;
const LIST_ORDER = "failed decision running stopped pending superseded skipped completed".split(
  " ",
);
// The name of a list → how many rows it shows, once the reader has asked for more.
const listLengths = new Map();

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

/** The first rows of a list, and a button that shows more. */
function firstOf(name, elements, draw, length = MAX_LISTED) {
  const shown = listLengths.get(name) ?? length;
  const rest = elements.length - shown;
  const more = rest > 0 && html("button", "more link", `and ${count(rest)} more`);
  if (more) withAttributes(more, { "data-more": name, "data-length": shown + 4 * MAX_LISTED });
  return { rows: elements.slice(0, shown).map(draw), more };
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
  const { rows, more } = firstOf(name, sorted, draw, length);
  const leftOut = notDrawn > 0 && aside(`${count(notDrawn)} more are left out of this page.`);
  return html("div", "works", ...rows, more, leftOut);
}

function listSection(name, title, entries, notDrawn = 0, length = MAX_LISTED) {
  const total = entries.length + notDrawn;
  const list = workList(name, entries, notDrawn, length);
  return total > 0 && section(name, `${title} · ${count(total)}`, list);
}

/** Events with their times. `textAbove` is a text that the panel already shows in full. */
function lineList(name, lines, { withWork = false, textAbove = null, length } = {}) {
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
      html("time", "", moment(line.time)),
      line.text !== null && line.text !== textAbove && foldedText(line.text),
    );
    const key = `${line.position} ${line.kind} ${line.workId}`;
    return keyed(key, html("li", "", positionButton(line.position, workId), body));
  };
  const { rows, more } = firstOf(name, lines, draw, length);
  return html("div", "lines", html("ol", "", ...rows), more);
}
