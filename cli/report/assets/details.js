// The side panel: the selected item as it stood at the position, or else matches, or a summary.

function createPanel(choose, goToPosition) {
  const MAX_LISTED = 50;
  const ORDER = ["failed", "decision", "running", "stopped", "pending", "superseded", "completed"];
  const REASON_WORDS = new Map([
    ["input_not_committed", "Waits for inputs"],
    ["upstream_failed", "Held up by work that failed or was stopped"],
    ["approval_required", "Waits for approval"],
    [
      "replay_confirm_required",
      "Its last attempt has an unknown outcome: confirm a replay or resolve it",
    ],
    ["operator_provision_unavailable", "The executor has no operator for it"],
    ["activation_limit", "Over the drive's limit, so it waits for the next wake-up"],
    ["graph_closed", "The graph was finished before it could start"],
  ]);
  const ENTRY_WORDS = new Map([
    ["intent_claimed", () => "Claimed"],
    ["attempt_begun", (attempt) => `Attempt ${attempt} began`],
    ["attempt_rearmed", (attempt) => `Attempt ${attempt} ended`],
    ["work_stopped", () => "Stopped"],
  ]);
  const LINK_WORDS = {
    record: "one record",
    each: "each",
    operator: "operator",
    replaces: "replaced",
  };
  const panel = byId("panel");
  let shownBefore = null;

  function button(className, action, ...children) {
    const element = html("button", className, ...children);
    element.addEventListener("click", action);
    return element;
  }

  const section = (name, title, ...children) =>
    html("section", name, html("h3", "", title), ...children);
  const aside = (text) => html("p", "aside", text);
  const badge = (look) => html("span", `badge ${look}`, LOOKS.get(look).join(" "));

  function facts(pairs) {
    const rows = pairs.filter(([, value]) => value);
    return html(
      "dl",
      "",
      ...rows.flatMap(([name, value]) => [html("dt", "", name), html("dd", "", value)]),
    );
  }

  function text(number) {
    const [start, cut, end] = data.texts[number] ?? [""];
    if (!start) return null;
    const gap = cut > 0 && html("span", "cut", `${plural(cut, "character")} left out`);
    return html("pre", "", start, gap, end);
  }

  function textSection(name, title, number) {
    const content = text(number);
    return content && section(name, title, content);
  }

  /** Entries are [work, remark]. In a long list, what needs a look comes first. */
  function workList(entries, notDrawn = 0) {
    const rank = ([work]) => ORDER.indexOf(lookOf(work));
    const sorted = entries.length > 8 ? [...entries].sort((a, b) => rank(a) - rank(b)) : entries;
    const list = html("div", "works");
    for (const [work, remark] of sorted.slice(0, MAX_LISTED)) {
      const look = lookOf(work);
      const mark = html("span", "mark", LOOKS.get(look)[0]);
      const parts = [mark, html("bdi", "", work.id), remark ? html("small", "", remark) : null];
      list.append(button(look, () => choose(work), ...parts));
    }
    const more = Math.max(0, entries.length - MAX_LISTED) + notDrawn;
    if (more) list.append(aside(`and ${count(more)} more, not listed`));
    return list;
  }

  function listSection(name, title, entries, notDrawn = 0) {
    const total = entries.length + notDrawn;
    return total > 0 && section(name, `${title} · ${count(total)}`, workList(entries, notDrawn));
  }

  function whyItWaits(work, row) {
    if (row.state !== "pending") return null;
    const reason = reasonOf(row);
    let why = REASON_WORDS.get(reason) ?? "Ready to start";
    if (reason === "input_not_committed" || reason === "upstream_failed") {
      const number = reason === "upstream_failed" ? row.bad : row.missing;
      why += `: ${row.waitingFor.join(", ") || `${count(number)} of them`}`;
    } else if (!reason && row.retryAt !== null) {
      why = `Its next attempt is due at ${moment(row.retryAt)}`;
    }
    const paused = standingNow().paused && aside("The graph is paused.");
    return section("why", "Why it waits", html("p", "", why), reason && aside(reason), paused);
  }

  function history(work, entries, ending) {
    const list = html("ol", "");
    for (const entry of entries) {
      const plain = words(entry.kind).replace(/^./, (letter) => letter.toUpperCase());
      const title = ENTRY_WORDS.get(entry.kind)?.(entry.attempt) ?? plain;
      const link = button("position", () => goToPosition(entry.position), `#${entry.position}`);
      link.title = moment(timeAt(entry.position));
      const content = entry === ending ? null : text(entry.text);
      const gist =
        content && html("summary", "", data.texts[entry.text][0].slice(0, 200).split("\n\n")[0]);
      const line = html("div", "", html("b", "", title), " ", html("span", "aside", entry.remark));
      if (content) line.append(html("details", "", gist, content));
      list.append(html("li", "", link, line));
    }
    const more = Object.entries(work.moreEntries).map(([kind, n]) => `${count(n)} ${words(kind)}`);
    const leftOut = more.length > 0 && aside(`Events left out: ${more.join(", ")}.`);
    return entries.length > 0 && section("history", "History", list, leftOut);
  }

  function details(work) {
    const close = button("close", () => choose(null), "×");
    close.setAttribute("aria-label", "Close the details");
    const title = html("h2", "", html("bdi", "", work.id), close);
    const row = rowOf(work);
    const added = work.rows[0].position;
    const toAdded = button("position", () => goToPosition(added), `#${added}`);
    if (!row) return [title, html("p", "", "Not in the graph yet. It is added at ", toAdded, ".")];

    const [by, revision, reason] = work.asked;
    const entries = work.entries.filter((entry) => entry.position <= view.position);
    const lastRun = entries.findLast((entry) =>
      ["completed", "failed", "retried"].includes(entry.kind),
    );
    const ending = lastRun?.kind === "retried" ? undefined : lastRun;
    const setback = entries.findLast((entry) => entry.kind !== "replay_confirmed");
    const isSetback = ["attempt_rearmed", "dispatch_failed"].includes(setback?.kind);
    const linked = (links, end) =>
      links.filter(holds).map((link) => [works[link[end]], LINK_WORDS[link.kind]]);
    const isInput = (link) => link.kind !== "replaces" && link.kind !== "operator";
    const users = work.uses.filter((link) => isInput(link) && works[link.target].group === null);
    const tries = row.attempts > 0 && ` ${plural(row.attempts, "attempt")}`;
    return [
      title,
      html("p", "state", badge(lookOf(work)), tries),
      facts([
        ["Agent", work.agent],
        ["Asked by", by],
        ["Added", html("span", "", toAdded, ` · revision ${revision}`)],
        ["Reason", reason],
        ["For each of", work.isGroup && work.each],
        ["Item of", work.group],
        ["Terms", work.options],
      ]),
      whyItWaits(work, row),
      textSection("instruction", "Instruction", work.instruction),
      ending?.kind === "failed" && textSection("error", "Error", ending.text),
      isSetback && textSection("error", "Last error", setback.text),
      ending?.kind === "completed" &&
        section("output", "Output", text(ending.text) ?? aside("Empty.")),
      listSection("inputs", "Inputs", linked(work.links.filter(isInput), "source"), work.moreLinks),
      listSection(
        "items",
        "Items",
        work.items.filter(rowOf).map((item) => [item]),
      ),
      history(work, entries, ending),
      textSection("item", "Item", work.item),
      textSection("args", "Args", work.args),
      listSection("users", "Read by", linked(users, "target")),
    ];
  }

  function summary() {
    const present = works.filter(rowOf);
    const urgent = present.filter((work) => ["failed", "decision"].includes(lookOf(work)));
    const begun = attempts.filter(({ work, begin }) => work !== null && begin <= view.position);
    return [
      html("h2", "", `At position ${count(view.position)}`),
      facts([
        ["Work", plural(present.length, "item")],
        ["Attempts", count(begun.length)],
        ["Began", moment(steps[0].time)],
        ["Elapsed", duration(steps[view.step].time - steps[0].time)],
      ]),
      present.length === 0 && aside("Work appears once its whole update is committed."),
      listSection(
        "urgent",
        "Failed, or needs a decision",
        urgent.map((work) => [work]),
      ),
      section(
        "help",
        "Reading this page",
        html(
          "p",
          "",
          "Click an item or a bar for its details. Move the slider to see the graph as it stood.",
        ),
        html("p", "", "Scroll to zoom and drag to pan, in the graph and in the timeline."),
        html(
          "p",
          "",
          "A grey frame holds items that share edges. Select one to outline its own neighbours.",
        ),
      ),
      section(
        "source",
        "Source",
        aside(`The log at position ${count(data.log.position)}, with this head:`),
        html("pre", "", data.log.head),
      ),
    ];
  }

  function matches() {
    const entries = [...view.matches].map((work) => [work, work.agent]);
    return [html("h2", "", `Found ${plural(entries.length, "item")}`), workList(entries)];
  }

  function update() {
    const parts = view.selected ? details(view.selected) : view.matches ? matches() : summary();
    panel.replaceChildren(...parts.filter(Boolean));
    if (shownBefore !== view.selected) panel.scrollTop = 0;
    shownBefore = view.selected;
  }

  return { update };
}
