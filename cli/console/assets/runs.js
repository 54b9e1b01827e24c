// The runs that match the filters in the address, and actions on all of them.

const BULK = {
  retry: ["Retry", "Retried", "Their failed work runs again, and keeps its finished steps."],
  confirm: [
    "Confirm",
    "Confirmed",
    "Steps with an unknown outcome run again, and changed paths are accepted. An effect may happen twice.",
  ],
  cancel: ["Cancel", "Cancelled", "Each runs its clean-up steps, and ends as cancelled."],
  forget: [
    "Forget",
    "Forgot",
    "Their arguments, messages, results and labels are erased for good.",
  ],
};
const SINCE = {
  "1h": "Last hour",
  "24h": "Last 24 hours",
  "7d": "Last 7 days",
  "30d": "Last 30 days",
};

function filterForm(given) {
  const select = (name, text, options) => {
    const value = given.get(name) ?? "";
    const isListed = !value || options.some(([each]) => each === value);
    return labelled(
      text,
      choice({ name }, [["", "Any"], ...options, ...(isListed ? [] : [[value, value]])], value),
    );
  };
  const text = (name, title, placeholder, value = given.get(name) ?? "") =>
    labelled(title, input({ name, placeholder, value, type: "search", autocapitalize: "off" }));
  const labels = given.getAll("label");
  const form = html(
    "form",
    "filters",
    select(
      "state",
      "State",
      [...STATES.keys()].map((state) => [state, capital(state)]),
    ),
    select(
      "waiting",
      "Waits because",
      [...REASONS].map(([reason, [text]]) => [reason, text]),
    ),
    text("agent", "Agent", "Any"),
    ...[...labels, ""].map((pair) => text("label", "Label", "name=value", pair)),
    text("error", "Error type", "Any"),
    select("since", "Updated", Object.entries(SINCE)),
    html("button", "", "Filter"),
  );
  form.onsubmit = (event) => {
    event.preventDefault();
    const index = [...form.elements].indexOf(document.activeElement);
    go(address("/runs", [...new FormData(form)]));
    document.querySelector(".filters").elements[index]?.focus();
  };
  form.onchange = ({ target }) => target.tagName === "SELECT" && form.requestSubmit();
  return form;
}

function outcomeList(runs) {
  const line = (run) => html("li", "", own(run.id), run.left_alone && soft(own(run.left_alone)));
  return html("ul", "preview", ...runs.map(line));
}

async function proposeBulk(verb, query) {
  const [label, past, effect] = BULK[verb];
  const plan = await ask("preview", { verb, query, by: "", seen: 0 }).catch((error) =>
    toast(error.message),
  );
  if (!plan) return;
  const [runs, left] = [false, true].map((isLeft) =>
    plan.runs.filter((run) => Boolean(run.left_alone) === isLeft),
  );
  const title = `${label} ${plural(runs.length, "run")}`;
  const more = ` More match than these newest ${count(plan.runs.length)}: graphfold ${verb} with the same filters reaches all.`;
  const leftAlone = (list) =>
    html("details", "", html("summary", "", `${count(list.length)} left alone`), outcomeList(list));
  propose({
    title,
    says: `${runs.length ? effect : "It applies to none of the runs that match."}${plan.more ? more : ""}`,
    body: [runs.length > 0 && outcomeList(runs), left.length > 0 && leftAlone(left)],
    label: runs.length > 0 && title,
    isDanger: verb !== "retry",
    route: "bulk",
    request: () => ({ verb, runs, seen: plan.seen }),
    done(answer) {
      const refused = answer.runs.filter((run) => run.left_alone);
      const text = `${past} ${plural(runs.length - refused.length, "run")}.`;
      if (refused.length)
        propose({ title: text, says: "These were left alone:", body: [outcomeList(refused)] });
      return text;
    },
  });
}

function runRow(row) {
  const cell = (className, ...children) => html("td", className, ...children);
  const gist = row.isGone ? "Has moved on" : gistOf(row);
  const cells = [
    cell("id", runLink(row.id)),
    cell("status", stateBadge(row)),
    cell("gist", withAttributes(soft(own(gist)), { title: visible(gist || "") })),
    cell("agent", own(row.agents?.join(", "))),
    cell("labels", ...chips(row.labels)),
    cell("spent", amounts(row.usage)),
    cell("updated", when(row.updated)),
  ];
  return keyed(row.id, html("tr", row.isGone ? "settled" : "", ...cells));
}

function runsScreen(root) {
  const given = inAddress();
  const filters = [...given].filter(([name]) => name !== "cursor");
  const [head, list, foot] = [html("div", ""), html("div", "box"), html("div", "pager")];
  const jump = html(
    "form",
    "jump",
    input({
      name: "id",
      type: "search",
      placeholder: "Open a run by its id",
      "aria-label": "Open a run by its id",
      required: "",
    }),
  );
  jump.onsubmit = (event) => (event.preventDefault(), go(address("/run", [...new FormData(jump)])));
  root.append(html("div", "page", pageTitle("Runs", jump), filterForm(given), head, list, foot));
  let [rows, pin, isPinned] = [[], null, false];

  function showNewer() {
    [rows, pin] = [[], null];
    scrollTo(0, 0);
    refresh();
  }

  return {
    title: "Runs",
    problemAt: list,
    query: () => ((isPinned = pin !== null && isInUse(list)) ? { pin } : {}),
    draw(view) {
      if (!isPinned) pin = service.position;
      // A run that goes on with `again` counts as newer, and keeps its row all the same.
      const isListed = ({ id }) => rows.some((row) => row.id === id);
      rows = steady(
        rows,
        [...view.rows, ...view.newer.filter(isListed)],
        (row) => row.id,
        isPinned,
      );
      const query = String(new URLSearchParams(filters));
      const bulk = Object.entries(BULK).map(([verb, [label]]) =>
        button(label, "", () => proposeBulk(verb, query)),
      );
      const hint = service.readOnly
        ? []
        : query
          ? [soft("All that match:"), ...bulk]
          : [soft("Set a filter to act on many at once")];
      const newer =
        !view.newer.every(isListed) && button("Show newer runs", "primary newer", showNewer);
      const shownText = html(
        "span",
        "shown",
        `${plural(rows.length, "run")}${view.next ? " on this page" : ""}, newest first`,
      );
      fill(
        head,
        html(
          "div",
          "toolbar",
          shownText,
          query && link("/runs", "", "Clear filters"),
          html("div", "buttons", ...hint),
        ),
        newer,
      );
      const titles = {
        id: "Run",
        status: "State",
        gist: "Detail",
        agent: "Agent",
        labels: "Labels",
        spent: "Spent",
        updated: "Updated",
      };
      const header = html(
        "tr",
        "",
        ...Object.entries(titles).map(([name, text]) => html("th", name, text)),
      );
      const table = html(
        "table",
        "",
        html("thead", "", header),
        html("tbody", "", ...rows.map(runRow)),
      );
      const nothing = query
        ? empty("No run matches", "Try fewer filters.")
        : empty("No runs yet", "They appear here as they start.");
      fill(list, rows.length ? table : nothing);
      fill(
        foot,
        given.has("cursor") && link(address("/runs", filters), "button", "Newest"),
        view.next && link(address("/runs", [...filters, ["cursor", view.next]]), "button", "Older"),
      );
    },
  };
}
