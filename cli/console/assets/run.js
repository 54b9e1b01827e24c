// One run or graph: what it needs, what it has said, and the report.

/** Lets the reader choose among `works`, and with `withStep` one of its steps. */
function workChoice(works, withStep, firstOption) {
  const chosen = new URLSearchParams(location.hash.slice(1)).get("work");
  const preset = works.find((each) => each.id === chosen) ?? works[0];
  const work = choice(
    {},
    works.map(({ id }) => [id, id]),
    preset.id,
  );
  const step = choice({}, []);
  work.onchange = () => {
    const names = works.find((each) => each.id === work.value).steps.map((name) => [name, name]);
    step.replaceChildren(
      ...choice({}, [...(firstOption ? [["", firstOption]] : []), ...names]).options,
    );
    step.selectedIndex = 0;
  };
  work.onchange();
  return {
    body: [works.length > 1 && labelled("Work", work), withStep && labelled("From step", step)],
    read: () => ({ work: work.value, name: (withStep && step.value) || null }),
  };
}

function runButtons(view) {
  const name = own(view.run ?? view.graph);
  const isOpen = ["running", "waiting"].includes(view.state);
  const failed = view.work.filter((work) => work.state === "failed" && work.canRedo);
  const ended = view.work.filter((work) => work.canRedo);
  const main = view.work.find((work) => work.id === view.agent);
  const action = (verb, label, className, options) =>
    button(label, className, () => {
      const { read = () => ({}), done, ...rest } = options();
      const request = () => ({ verb, graph: view.graph, run: view.run, ...read() });
      propose({ title: label, label, ...rest, request, done: done.call ? done : () => done });
    });
  const post = () => {
    const [message, key] = [freeControl("Message"), crypto.randomUUID()];
    return {
      title: "Post a message",
      says: ["It waits in the mailbox of ", name, " until the run takes it."],
      body: [message.element],
      read: () => ({ value: message.read(), key }),
      done: "The message is posted.",
    };
  };
  const fork = () => {
    const from = workChoice([main], true);
    const id = input({
      required: "",
      value: `${view.run.slice(0, 200)}-fork-${crypto.randomUUID().slice(0, 4)}`,
    });
    return {
      says: [
        "A new run begins with a copy of the history before that step, and runs the rest anew, effects included. ",
        name,
        " is untouched.",
      ],
      body: [...from.body, labelled("Id of the new run", id)],
      read: () => ({ name: from.read().name, key: id.value }),
      done: () => (go(address("/run", { id: id.value })), "This is the fork."),
    };
  };
  return [
    isOpen && main && action("post", "Post", "", post),
    failed.length > 0 &&
      action("retry", "Retry", "primary", () => ({
        says: "The failed work runs again, and keeps its finished steps.",
        ...workChoice(failed, false),
        done: "It is tried again.",
      })),
    ended.length > 0 &&
      action("redo", "Redo", "", () => ({
        says: "That step and all after it run again, effects included, and their questions are asked anew. So does work that read a result which comes out different.",
        ...workChoice(ended, true, "The start"),
        isDanger: true,
        done: "It runs again.",
      })),
    main?.steps?.length > 0 && action("fork", "Fork", "", fork),
    view.paused &&
      view.isLatest &&
      action("wake", "Resume", "primary", () => ({
        says: [name, " goes on from where it was paused."],
        done: "Resumed.",
      })),
    isOpen &&
      !view.paused &&
      action("pause", "Pause", "", () => ({
        says: ["What runs in ", name, " is interrupted, and nothing starts until it is resumed."],
        done: "Paused.",
      })),
    isOpen &&
      main &&
      action("cancel", "Cancel", "risky", () => ({
        title: "Cancel the run",
        label: "Cancel the run",
        says: [name, " runs its clean-up steps, and then ends as cancelled with its children."],
        isDanger: true,
        done: "It is being cancelled.",
      })),
  ];
}

/** Agents often emit as a whole what they have just streamed. */
function isNews([, kind, text], index, all) {
  const [, kindBefore, streamed] = all[index - 1] ?? [];
  const isRepeat = [text, text.replace(/^\w+: /, "")].some((each) => each.trim() === streamed);
  return !(kind === "emit" && kindBefore === "stream" && isRepeat);
}

function runScreen(root) {
  const head = html("div", "run-head");
  const cards = createCards(false);
  const said = withAttributes(html("div", "said"), {
    tabindex: 0,
    role: "log",
    "aria-live": "off",
    "aria-label": "Messages and output",
  });
  const side = html("div", "run-side", html("h2", "", "Messages and output"), said, cards.element);
  const slot = html("div", "run-report");
  const page = root.appendChild(html("div", "run", head, side, slot));
  const links = { graph: (graph) => address("/run", { graph }), label: labelAddress };
  let report, reported, hasSide;
  // A reader who is busy with the report stays on its turn when the run goes on to the next.
  const isBeingRead = () =>
    Boolean(location.hash) ||
    slot.contains(document.activeElement) ||
    slot.querySelector("#panel")?.scrollTop > 0;

  function showLatest() {
    history.replaceState(null, "", location.pathname + location.search);
    reported = null;
    refresh();
  }

  function drawReport(data) {
    if (data === reported) return;
    if (data.graph === reported?.graph) report.update(data);
    else if (reported && isBeingRead()) return;
    else {
      report?.unmount();
      slot.replaceChildren(part("report-markup").content.cloneNode(true));
      report = mountReport(slot.firstElementChild, data, links);
    }
    reported = data;
  }

  return {
    title: inAddress().get("graph") ?? inAddress().get("id") ?? "Run",
    query: () => (reported && isBeingRead() ? { report: reported.graph } : {}),
    leave: () => report?.unmount(),
    draw(view) {
      const about = [view.agent && `Agent ${view.agent}`, gistOf(view), amounts(view.usage)].filter(
        Boolean,
      );
      const latest =
        !view.isLatest &&
        link(address("/run", { id: view.run }), "button", "Go to the latest turn");
      drawReport(view.report);
      const newer =
        reported.graph !== view.graph && button("Show the latest turn", "primary", showLatest);
      fill(
        head,
        html("h1", "", own(view.isLatest ? (view.run ?? view.graph) : view.graph)),
        stateBadge(view),
        html("span", "soft about", about.join(" · ")),
        html("div", "buttons", latest, newer, ...(service.readOnly ? [] : runButtons(view))),
      );
      const isAtEnd = said.scrollHeight - said.scrollTop - said.clientHeight < 8;
      const bubbles = view.said
        .filter(isNews)
        .map(([position, kind, text]) => keyed(position, html("pre", kind, text)));
      if (view.state === "failed" && view.error) bubbles.push(html("pre", "problem", view.error));
      fill(said, bubbles.length ? bubbles : html("p", "none", "None so far."));
      hasSide = cards.update(view.cards) > 0 || bubbles.length > 0 || hasSide || view.run !== null;
      page.classList.toggle("bare", !hasSide);
      if (isAtEnd) said.scrollTop = said.scrollHeight;
    },
  };
}
