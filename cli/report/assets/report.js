// The controls, and the wiring between the parts of the page.

const graph = createGraph((work) => change({ workId: work?.id ?? null }));
const timeline = createTimeline(
  (work) => navigate({ workId: work.id }),
  (stop) => navigate({ position: stops[stop].position }),
);
const panel = createPanel(navigate);
const browserHistory = createHistory(restore);
const legend = new Map([...LOOKS.keys(), ...CATEGORIES.keys()].map(legendButton));
let player = null;
let isPressed = false;

function show({ position = view.asked, ...choices }, isNewData = false) {
  view.stop = Math.max(0, lastAtMost(stops, position));
  view.position = stops[view.stop].position;
  view.asked = Math.min(position, stops.at(-1).position);
  Object.assign(view, choices);
  view.needle = visible(view.query.trim()).toLowerCase();
  view.selected = workById.get(view.workId) ?? null;
  view.matches = findMatches();
  updateHeader();
  updateControls(isNewData);
  for (const part of [graph, timeline, panel]) part.update(isNewData);
}

function change(choices, gesture = null) {
  show(choices);
  browserHistory.remember(gesture);
}

/** A jump, which also brings the chosen work into sight. */
function navigate(choices) {
  if ("position" in choices) pause();
  change(choices);
  if (choices.workId && view.selected) graph.reveal(view.selected);
}

function restore(choices) {
  pause();
  byId("search").value = choices.query;
  show(choices);
  if (view.selected) graph.reveal(view.selected);
}

function slideTo(stop) {
  change({ position: stops[clamp(stop, 0, stops.length - 1)].position }, "slide");
}

function legendButton(filter) {
  const label = LOOKS.get(filter)?.join(" ") ?? CATEGORIES.get(filter);
  const element = html("button", `badge ${filter}`, `${label} `, html("b", ""));
  element.addEventListener("click", () =>
    change({ filter: view.filter === filter ? null : filter, workId: null }),
  );
  return [filter, byId("legend").appendChild(element)];
}

function updateHeader() {
  const row = current(graphRows);
  const numbers = { ...row.leftOut, ...row.counts };
  for (const look of works.filter((work) => !repeatsItsItems(work)).map(lookOf)) {
    numbers[look] = (numbers[look] ?? 0) + 1;
  }
  for (const [filter, element] of legend) {
    const number = count(numbers[filter] ?? 0);
    if (element.lastChild.textContent !== number) element.lastChild.textContent = number;
    element.classList.toggle("none", !numbers[filter]);
    element.setAttribute("aria-pressed", view.filter === filter);
  }
  byId("standing").textContent = row.label;
}

function updateControls(isNewData) {
  const stop = stops[view.stop];
  const subject = isolated(works[stop.work]?.id ?? "");
  const what = html("span", "", html("b", "", words(stop.kind)), " ", subject);
  patch(byId("caption"), [what, html("time", "", moment(stop.time))]);
  byId("slider").value = view.stop;
  byId("slider").setAttribute("aria-valuetext", `position ${stop.position}`);
  if (!isNewData || document.activeElement !== byId("position")) {
    byId("position").value = stop.position;
  }
}

function pause() {
  clearInterval(player);
  player = null;
  byId("play").textContent = "Play";
}

function play() {
  const stride = Math.ceil(stops.length / 150);
  if (view.stop === stops.length - 1) slideTo(0);
  byId("play").textContent = "Pause";
  player = setInterval(() => {
    if (isPressed) return; // What is under a pressed pointer must stay there until the click.
    slideTo(view.stop + stride);
    if (view.stop === stops.length - 1) pause();
  }, 100);
}

function sayWhatIsLeftOut() {
  const { states, troubled, events } = data.leftOut;
  const hidden = Object.values(states).reduce((sum, number) => sum + number, 0);
  const byState = Object.entries(states).map(([state, number]) => `${count(number)} ${state}`);
  const sentences = [
    hidden &&
      `This page draws ${count(works.length)} of ${count(works.length + hidden)} work items, ` +
        `first those with a failure or a decision. It counts all, and leaves out ` +
        `${byState.join(", ")}, with their edges. A grey line in the timeline shows when they ran.`,
    troubled && `${count(troubled)} of those had a failure or a decision.`,
    events && `The slider skips ${plural(events, "event")}.`,
    data.drawing.moreEdges && `It draws all but ${plural(data.drawing.moreEdges, "edge")}.`,
  ].filter(Boolean);
  byId("left-out").hidden = sentences.length === 0;
  byId("left-out").textContent = `${sentences.join(" ")} The graphfold command has the rest.`;
}

/** The graph's labels, and its place in its run. */
function sayWhereItBelongs() {
  const linked = (element, href) =>
    href ? withAttributes(html("a", "", element), { href }) : element;
  const graphLink = (text, id) =>
    id && html("span", "", text, linked(isolated(id), links?.graph(id)));
  const label = ([name, value]) =>
    html("span", "label", linked(isolated(`${name}=${value}`), links?.label(name, value)));
  const { id, turn, previous, next, forkedFrom } = data.run ?? {};
  const parts = [
    ...Object.entries(data.labels).map(label),
    (previous || next) && html("span", "", `Turn ${count(turn)} of run `, isolated(id)),
    graphLink("Comes after ", previous),
    graphLink("Goes on in ", next),
    graphLink("A fork of ", forkedFrom),
  ].filter(Boolean);
  patch(byId("origin"), parts);
  byId("origin").hidden = parts.length === 0;
}

function onControl(id, kind, action) {
  byId(id).addEventListener(kind, (event) => {
    pause();
    action(event.target);
  });
}

onControl("slider", "input", (slider) => slideTo(slider.valueAsNumber));
onControl("position", "focus", () => {});
onControl("position", "change", (box) =>
  change({ position: box.value ? box.valueAsNumber : view.position }),
);
onControl("back", "click", () => slideTo(view.stop - 1));
onControl("forward", "click", () => slideTo(view.stop + 1));
onControl("search", "input", (box) =>
  change({ query: box.value.trim(), workId: null }, "type"),
);
byId("search").addEventListener("keydown", (event) => {
  if (event.key !== "Enter" || !view.matches?.size) return;
  const found = [...view.matches];
  const exact = !view.selected && found.find((work) => work.id.toLowerCase() === view.needle);
  navigate({ workId: (exact || found[(found.indexOf(view.selected) + 1) % found.length]).id });
});
byId("play").addEventListener("click", () => (player ? pause() : play()));
onWindow("keydown", (event) => event.key === "Escape" && change({ workId: null }));
onWindow("pointerdown", () => (isPressed = true));
for (const kind of ["pointerup", "pointercancel", "contextmenu", "blur"]) {
  onWindow(kind, () => (isPressed = false));
}

function draw() {
  loadData();
  const everShown = new Set([
    ...["pending", "running", "completed", "failed", ...CATEGORIES.keys()],
    ...works.flatMap((work) => work.rows.flat().map((row) => row.look)),
    ...graphRows.flatMap((row) => Object.keys(row.leftOut)),
  ]);
  for (const [filter, element] of legend) element.hidden = !everShown.has(filter);
  byId("title").textContent = visible(data.graph);
  byId("slider").max = stops.length - 1;
  byId("last").textContent = `of ${stops.at(-1).position}`;
  root.classList.toggle("single", isSingleRun());
  sayWhereItBelongs();
  sayWhatIsLeftOut();
  timeline.draw();
  graph.draw();
}

/** What `mountReport` returns. */
function start() {
  draw();
  restore(choicesInAddress());
  return {
    /** Takes newer data of the same graph. A reader at the end stays at the end. */
    update(newer) {
      const position = view.stop === stops.length - 1 ? Infinity : view.position;
      data = newer;
      draw();
      show({ position }, true);
    },
    unmount() {
      pause();
      mounted.abort();
    },
  };
}
