// What waits for a person. A run's page shows the same cards.

const cardKey = (card) => JSON.stringify([card.graph, card.work, card.key]);

function shown(pairs) {
  const row = ([name, text]) => [
    name && html("dt", "", own(words(name))),
    html("dd", name ? "" : "whole", html("pre", "", text)),
  ];
  return pairs.length > 0 && html("dl", "shows", ...pairs.flatMap(row));
}

/** The title, the words and the buttons of each kind of card. */
function cardParts(card, decide) {
  const subject = own(card.work === card.agent ? card.run : `${card.work} of ${card.run}`);
  const action = (verb, label, className, options) =>
    button(label, className, () =>
      decide(verb, { title: label, label, isDanger: className === "risky", ...options() }),
    );
  const redo = action("redo", "Start over", "risky", () => ({
    says: ["Every step of ", subject, " runs again, effects included."],
    done: "It starts over.",
  }));
  switch (card.reason) {
    case "answer_required":
      return {
        title: ["Question ", html("code", "", own(card.name))],
        note: card.deadline && html("p", "soft", "It times out ", when(card.deadline), "."),
        problem: card.rejected && `The last answer did not fit: ${card.rejected}`,
        buttons: [html("button", "primary", "Answer")],
      };
    case "approval_required":
      return {
        title: ["Approve ", html("code", "", own(card.work))],
        buttons: [
          action("approve", "Approve", "primary", () => ({
            says: [subject, " will run."],
            done: "Approved.",
          })),
          action("reject", "Reject", "risky", () => ({
            says: [subject, " is stopped, and never runs."],
            done: "Rejected.",
          })),
        ],
      };
    case "replay_confirm_required": {
      const what = card.steps.length ? `step ${card.steps.join(", ")}` : "its last attempt";
      const copy = card.isCopy
        ? " This log is a copy, and the original may have gone further."
        : "";
      return {
        title: ["Unknown outcome of ", html("code", "", own(card.steps.join(", ") || card.work))],
        note: html(
          "p",
          "",
          `It may or may not have had its effect. Find out, and then say which.${copy}`,
        ),
        problem: card.error,
        buttons: [
          action("resolve", "Record its outcome", "primary", () => resolution(card)),
          action("confirm", "Run it again", "risky", () => ({
            says: [
              "In ",
              subject,
              `, ${what} runs again. If it had its effect, that happens twice.`,
            ],
            done: "It runs again.",
          })),
        ],
      };
    }
    case "path_changed":
      return {
        title: ["The code takes another path"],
        note: html(
          "p",
          "",
          `${capital(card.detail)}. If the code is rolled back, it goes on by itself.`,
        ),
        buttons: [
          action("confirm", "Accept the new path", "primary", () => ({
            says: ["In ", subject, `, ${card.accepted}.`],
            done: "The new path is accepted.",
          })),
          redo,
        ],
      };
    default: {
      const spent = Object.entries(card.limits);
      const used = spent.map(
        ([name, limit]) => `${amount(card.usage[name] ?? 0)} of ${amount(limit)} ${name}`,
      );
      const shared =
        "A budget that it shares by its labels is spent. It goes on in the next period, or once system.set_budget raises that.";
      return {
        title: ["The budget is spent"],
        note: html("p", "", used.length ? `It has used ${used.join(" and ")}.` : shared),
        buttons: spent.map(([name, limit]) =>
          action("budget", `Raise ${name}`, "primary", () => {
            const control = numberControl(
              { minimum: 0, default: limit * 2 || 1 },
              { required: "" },
            );
            return {
              says: [own(card.run), " goes on until it has spent this much in all."],
              body: [fieldOf(`New limit on ${name}`, control)],
              request: () => ({ name, value: control.read(), work: "" }),
              done: "The limit is raised.",
            };
          }),
        ),
      };
    }
  }
}

function resolution({ steps }) {
  const step = choice(
    {},
    steps.map((name) => [name, name]),
  );
  const outcome = choice({}, [
    ["", "It succeeded, with this result"],
    ["failed", "It failed, with this error"],
  ]);
  const value = freeControl("Result or error");
  const error = () => value.element.querySelector("textarea").value;
  return {
    says: "The run goes on from what you record here, and does not run it again.",
    body: [steps.length > 1 && labelled("Step", step), labelled("Outcome", outcome), value.element],
    request: () => ({
      name: step.value || null,
      ...(outcome.value ? { error: error() } : { value: value.read() }),
    }),
    done: "The outcome is recorded.",
  };
}

function drawCard(card, withRun, remove) {
  function decide(verb, { body = [], request = () => ({}), done, ...options }) {
    propose({
      ...options,
      body: [shown(card.shows), ...body],
      request: () => ({ verb, graph: card.graph, work: card.work, ...request() }),
      done: () => (remove(card), done),
    });
  }
  const { title, note, problem, buttons } = cardParts(card, decide);
  const asks = card.reason === "answer_required" && !service.readOnly;
  const control = asks && controlFor(card.schema);
  const answer =
    asks && html("div", "answer", fieldOf("Your answer", control, card.schema?.description));
  if (answer) Object.assign(withAttributes(answer, { "data-kept": "" }), { control });
  const gone = [
    button("Dismiss", "", () => remove(card)),
    html("span", "gone", "This no longer waits for you."),
  ];
  const form = html(
    "form",
    `card ${card.isGone ? "settled" : ""}`,
    html("div", "card-head", html("h2", "", ...title), when(card.since)),
    withRun && html("p", "from", runLink(card.run), soft(own(card.agent)), ...chips(card.labels)),
    shown(card.shows),
    note && keyed("note", note),
    problem && html("pre", "problem", problem),
    answer,
    keyed(
      "buttons",
      html("div", "buttons", ...(card.isGone ? gone : service.readOnly ? [] : buttons)),
    ),
  );
  form.onsubmit = (event) => {
    event.preventDefault();
    const value = event.target.querySelector(".answer").control.read() ?? "null";
    decide("send", {
      title: `Answer ${card.name}`,
      says: [own(card.run), " goes on with this answer. It cannot be taken back."],
      body: [html("pre", "value", { true: "Yes", false: "No" }[value] ?? value)],
      label: "Send answer",
      request: () => ({ name: card.name, value }),
      done: "The answer is sent.",
    });
  };
  return keyed(cardKey(card), form);
}

/** A list of cards, which keeps its reader's place. */
function createCards(withRun) {
  const element = withAttributes(html("div", "cards"), { tabindex: -1 });
  let cards = [];
  const draw = () =>
    fill(
      element,
      cards.map((card) => drawCard(card, withRun, remove)),
    );

  function remove(card) {
    const index = cards.findIndex((each) => cardKey(each) === cardKey(card));
    if (index < 0) return;
    cards.splice(index, 1);
    draw();
    (element.children[index]?.querySelector("a, input, textarea, button") ?? part("screen")).focus({
      preventScroll: true,
    });
  }

  element.addEventListener("input", ({ target }) => target.setAttribute("data-typed", ""));
  return {
    element,
    update(items) {
      cards = steady(cards, items, cardKey, isInUse(element));
      draw();
      return cards.length;
    },
  };
}

function inboxScreen(root) {
  const reason = inAddress().get("reason");
  const [head, foot, cards] = [html("div", ""), html("div", ""), createCards(true)];
  let last = 0;
  root.append(html("div", "page narrow", head, cards.element, foot));
  return {
    title: "Inbox",
    query: () => (isInUse(cards.element) ? { until: last } : {}),
    draw(view) {
      last = view.last;
      const tab = (name, text, number) => {
        const element = link(
          address("/inbox", { reason: name }),
          "",
          text,
          " ",
          html("b", "", count(number)),
        );
        return name === reason ? withAttributes(element, { "aria-current": "true" }) : element;
      };
      const tabs = FOR_PEOPLE.map((name) =>
        tab(name, REASONS.get(name)[1], view.waiting[name] ?? 0),
      );
      fill(
        head,
        pageTitle("Inbox", soft("Earliest runs first")),
        html("div", "tabs", tab(null, "All", service.needs), ...tabs),
      );
      const later =
        view.more && link(address("/inbox", { reason, after: view.last }), "button", "Later ones");
      const first =
        inAddress().has("after") && link(address("/inbox", { reason }), "button", "Earliest");
      const nothing =
        !cards.update(view.cards) &&
        empty("Nothing waits for a person", "Questions and approvals appear here as they come.");
      fill(foot, nothing, html("div", "pager", first, later));
    },
  };
}
