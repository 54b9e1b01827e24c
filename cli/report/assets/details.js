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
  const rest = work ? (work.command ?? data.whyCommand.join(workId)) : data.eventsCommand;
  const absent = data.leftOut.unnamed
    ? "This page has no such work."
    : "The graph has no such work.";
  return [
    workHeading(workId),
    html("p", "", isKnown ? "This work is in the graph, but was left out of this page." : absent),
    work && aside(`At the end of the log it is ${work.state}.`),
    isKnown && html("p", "", command(rest)),
    lines.length > 0 && section("history", "Its failures and decisions", lineList("own", lines)),
  ];
}

/** Who stopped the work and why. A rejection comes just before its stop. */
function stopOf(work) {
  const lines = soFar(work.lines);
  const last = lines.findLastIndex((line) => line.kind === "work_stopped");
  const line = lines[last - 1]?.kind === "rejected" ? lines[last - 1] : lines[last];
  return line && `${line.title} ${line.remark}`.trim();
}

function whySection(work, row) {
  const said = data.phrases[row.detail];
  const stop = row.state === "stopped" && stopOf(work);
  const detail = stop ? said.replace("was stopped", () => stop) : said;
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
  const stepKinds = new Set(work.lines.filter((line) => line.step).map((line) => line.kind));
  const list = (name, title, isStep, options) => {
    const lines = soFar(work.lines).filter((line) => Boolean(line.step) === isStep);
    const more = Object.entries(work.moreLines)
      .filter(([kind]) => stepKinds.has(kind) === isStep)
      .map(([kind, number]) => `${count(number)} ${words(kind)}`);
    const notice = `${isStep ? "Earlier events" : "Events"} left out: ${more.join(", ")}. `;
    const leftOut = more.length > 0 && html("p", "cut", notice, "All: ", command(work.command));
    const rows = lineList(name, lines, { fromEnd: true, ...options });
    return (lines.length > 0 || leftOut) && section(name, title, leftOut, rows);
  };
  return [
    list("steps", "Steps and questions", true),
    list("history", "History", false, { textAbove: row.output, length: 200 }),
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
    whySection(work, row),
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
