// The side panel for one item, as it stood at the position.

const LINK_WORDS = { record: "one record", each: "each" };

function workHeading(workId) {
  const link = withAttributes(html("a", "link", "Link"), { href: addressOfView() });
  const close = withAttributes(html("button", "close", "×"), {
    "data-close": "",
    "aria-label": "Close the details",
  });
  return heading(isolated(workId), link, close);
}

function leftOutDetails(workId) {
  const work = leftOutWork.find(({ id }) => id === workId);
  const lines = soFar(notable).filter((line) => line.workId === workId);
  const isKnown = work || lines.length > 0;
  const absent = data.leftOut.unnamed
    ? "This page has no such work."
    : "The graph has no such work.";
  return [
    workHeading(workId),
    html("p", "", isKnown ? "This work is in the graph, but was left out of this page." : absent),
    work && aside(`At the end of the log it is ${work.state}.`),
    isKnown && html("p", "", command(data.whyCommand)),
    lines.length > 0 && section("history", "Its failures and decisions", lineList("own", lines)),
  ];
}

function whySection(row) {
  const detail = data.phrases[row.detail];
  const title = row.state === "pending" ? "Why it waits" : "Status";
  const questions = table("TitledText", row.questions).map(({ title, text }) =>
    html("div", "question", html("b", "", title), text !== null && textBox(text)),
  );
  const commands = table("CommandLine", row.commands).map(({ when, line }) =>
    html("p", "", when && html("span", "when", `${when}:`), command(line)),
  );
  const notes = row.notes.map((note) => aside(`Note: ${data.phrases[note]}.`));
  const parts = [...(detail ? [html("p", "", detail)] : []), ...notes, ...questions, ...commands];
  return parts.length > 0 && section("why", title, ...parts);
}

function promptSection(run) {
  if (!run) return section("prompt", "Prompt", aside("None yet: it is fixed when a run starts."));
  return textSection("prompt", "Prompt", run.prompt);
}

/** What the run was given. The list of inputs has the work that these came from. */
function readSection(run) {
  if (!run?.inputs.length) return null;
  const draw = ({ name, text }) =>
    text === null ? aside(isolated(name), ": no output") : foldedText(text, `${name}: `);
  const more =
    run.moreInputs > 0 &&
    aside(`${count(run.moreInputs)} more are left out. Each is the output of its own item.`);
  return section("read", "What it read", ...run.inputs.map(draw), more);
}

function historySections(work, row) {
  const lines = soFar(work.lines);
  const steps = lines.filter((line) => line.isStep);
  const others = lines.filter((line) => !line.isStep);
  const more = Object.entries(work.moreLines).map(([kind, n]) => `${count(n)} ${words(kind)}`);
  const leftOut =
    more.length > 0 &&
    html("p", "cut", `Events left out: ${more.join(", ")}. All of them: `, command(work.command));
  const history = lineList("history", others, { textAbove: row.output, length: 200 });
  return [
    steps.length > 0 && section("steps", "Steps and questions", lineList("steps", steps)),
    lines.length > 0 && section("history", "History", leftOut, history),
  ];
}

function workDetails(work) {
  const row = rowOf(work);
  const added = work.versions[0].position;
  if (!row) {
    const absent = html(
      "p",
      "",
      "Not in the graph yet. It is added at ",
      positionButton(added),
      ".",
    );
    return [workHeading(work.id), absent];
  }
  const version = current(work.versions);
  const asRedone = (part) => (version[part] === work.versions[0][part] ? "" : ", as redone");
  const run = work.runs[row.run];
  const linked = (links, end) =>
    links.filter(holds).map((link) => [works[link[end]], LINK_WORDS[link.kind]]);
  const isInput = (link) => ["after", "each", "record"].includes(link.kind);
  const users = work.uses.filter((link) => isInput(link) && works[link.target].group === null);
  const children = work.uses.filter((link) => link.kind === "child");
  const items = work.items.filter(rowOf).map((item) => [item]);
  const tries = row.attempts > 0 && ` ${plural(row.attempts, "attempt")}`;
  const when = [` · revision ${work.revision}`, html("time", "", moment(timeAt(added)))];
  return [
    workHeading(work.id),
    html("p", "state", badge(row.look), tries),
    facts([
      ["Agent", work.agent],
      ["Asked by", work.askedBy],
      ["Added", html("span", "", positionButton(added), ...when)],
      ["Reason", work.reason],
      ["Added by", work.parent !== null && workLink(work.parent)],
      ["For each of", work.each !== null && workLink(work.each)],
      ["Item of", work.group !== null && workLink(work.group)],
      ["Terms", version.terms],
      ["Usage", row.usage],
    ]),
    whySection(row),
    textSection("error", row.state === "failed" ? "Error" : "Last error", row.error),
    textSection("instruction", `Instruction${asRedone("instruction")}`, version.instruction),
    textSection("output", "Output", row.output),
    listSection("inputs", "Inputs", linked(work.links.filter(isInput), "source"), work.moreLinks),
    listSection("items", "Items", items, work.isGroup ? notDrawnIn(work.unit) : 0),
    listSection("children", "Work that it added", linked(children, "target")),
    ...historySections(work, row),
    textSection("item", "Item", version.item),
    textSection("args", `Args${asRedone("args")}`, version.args),
    readSection(run),
    !work.isGroup && promptSection(run),
    listSection("users", "Read by", linked(users, "target")),
  ];
}
