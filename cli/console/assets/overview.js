// The whole log at a glance.

function figureList(rows, nothing) {
  const row = ([href, text, number, className = ""]) =>
    keyed(href, link(href, `line ${className}`, html("span", "", text), html("b", "", number)));
  return rows.length ? rows.map(row) : html("p", "none", nothing);
}

function shortRuns(rows, nothing) {
  const draw = (row) => {
    const about = gistOf(row) || row.agents?.join(", ");
    const parts = [
      stateBadge(row),
      html("span", "what", own(row.id), soft(own(about))),
      when(row.updated),
    ];
    return keyed(row.id, link(address("/run", { id: row.id }), "line", ...parts));
  };
  return rows.length ? rows.map(draw) : html("p", "none", nothing);
}

function dayChart(days, unit) {
  const most = Math.max(...days.map(([, spent]) => spent[unit] ?? 0)) || 1;
  const bars = days.map(([day, spent], index) => {
    const height = Math.max(2, (60 * (spent[unit] ?? 0)) / most);
    const place = {
      x: index * 20 + 2,
      y: 60 - height,
      width: 16,
      height,
      class: spent[unit] ? "" : "zero",
    };
    return svg("rect", place, svg("title", {}, `${day}: ${amount(spent[unit] ?? 0)} ${unit}`));
  });
  const frame = { viewBox: `0 0 ${days.length * 20} 60`, preserveAspectRatio: "none", role: "img" };
  const chart = svg("svg", { ...frame, "aria-label": `${visible(unit)} by day` }, ...bars);
  return html("div", "chart", chart, html("p", "", soft(days[0][0]), soft("Today, in UTC")));
}

function spending({ spent, days, byLabel }) {
  const units = Object.keys(spent.ever).sort((a, b) => spent.ever[a] - spent.ever[b]);
  if (!units.length)
    return box("Spending", null, html("p", "none", "No run has recorded any yet."));
  const unit = units.find((name) => name === inAddress().get("unit")) ?? units[0];
  const tab = (name) =>
    withAttributes(link(address("/", { unit: name }), "", own(name)), {
      "aria-current": name === unit,
    });
  const total = ([period, text]) =>
    html("div", "", soft(text), html("b", "", amount(spent[period][unit] ?? 0)));
  const top = byLabel
    .filter(([, , usage]) => usage[unit])
    .sort((a, b) => b[2][unit] - a[2][unit])
    .slice(0, 4)
    .map(([name, value, usage]) => [
      labelAddress(name, value),
      own(`${name}=${value}`),
      amount(usage[unit]),
    ]);
  return box(
    "Spending",
    html("div", "tabs", ...units.slice(0, 4).map(tab)),
    html(
      "div",
      "totals",
      ...Object.entries({ day: "Today", month: "This month", ever: "In all" }).map(total),
    ),
    dayChart(days, unit),
    top.length > 0 && [
      html("h3", "", "This month, by the labels of recent runs"),
      ...figureList(top),
    ],
  );
}

function overviewScreen(root) {
  const page = root.appendChild(html("div", "page"));
  let view;
  return {
    title: "Overview",
    draw(newer) {
      const hasRows =
        view && page.querySelector(".lists") && isAimedAt(page.querySelector(".lists"));
      view = hasRows ? { ...newer, recent: view.recent, failed: view.failed } : newer;
      const { counts, waiting, oldest_due: due, log_bytes: bytes } = view.stats;
      const tile = ([state, look]) =>
        link(
          address("/runs", { state }),
          `tile ${look}`,
          html("span", "", capital(state)),
          html("b", "", count(counts[state] ?? 0)),
        );
      const people = FOR_PEOPLE.map((reason) => [
        address("/inbox", { reason }),
        REASONS.get(reason)[1],
        count(waiting[reason] ?? 0),
        waiting[reason] ? "urgent" : "quiet",
      ]);
      const others = [...REASONS]
        .filter(([reason]) => waiting[reason] && !FOR_PEOPLE.includes(reason))
        .map(([reason, [, text]]) => [
          address("/runs", { waiting: reason }),
          text,
          count(waiting[reason]),
        ]);
      const size =
        bytes < 1e9 ? `${amount(Math.ceil(bytes / 1e6))} MB` : `${amount(bytes / 1e9)} GB`;
      const lag =
        due >= 2
          ? html("span", due > 60 ? "late" : "", `Oldest due work has waited ${span(due)}`)
          : "No work is overdue";
      fill(
        page,
        pageTitle("Overview", soft(lag, ` · Log of ${size}`)),
        html("div", "tiles", ...[...STATES].map(tile)),
        html(
          "div",
          "columns",
          box(
            "Needs a person",
            link("/inbox", "", "Open the inbox"),
            figureList(people),
            others.length > 0 && [html("h3", "", "Other runs wait for"), ...figureList(others)],
          ),
          spending(view),
        ),
        html(
          "div",
          "columns lists",
          box(
            "Latest runs",
            link("/runs", "", "All runs"),
            shortRuns(view.recent, "None has started yet."),
          ),
          box(
            "Failed runs",
            link("/runs?state=failed", "", "All failed"),
            shortRuns(view.failed, "None has failed."),
          ),
        ),
      );
    },
  };
}
