// The controls, and the wiring between the parts of the page.

const graph = createGraph(select);
const timeline = createTimeline(choose, goTo);
const panel = createPanel(choose, goToPosition);
const legend = new Map([...LOOKS.keys()].map((look) => [look, legendButton(look)]));
let player = null;

function select(work) {
  view.selected = work;
  update();
}

function choose(work) {
  select(work);
  if (work) graph.reveal(work);
}

function goTo(step) {
  view.step = clamp(step, 0, steps.length - 1);
  view.position = steps[view.step].position;
  update();
}

function goToPosition(position) {
  goTo(lastAtMost(steps, position));
}

function legendButton(look) {
  const [mark, name] = LOOKS.get(look);
  const element = html("button", `badge ${look}`, `${mark} ${name} `, html("b", ""));
  element.addEventListener("click", () => {
    view.look = view.look === look ? null : look;
    select(null);
  });
  return byId("legend").appendChild(element);
}

function isMatch(work) {
  const hasText = [work.id, work.agent].some((text) => text.toLowerCase().includes(view.query));
  return hasText && rowOf(work) && (!view.look || lookOf(work) === view.look);
}

function update() {
  view.matches = view.query || view.look ? new Set(works.filter(isMatch)) : null;
  const looks = works.map(lookOf);
  for (const [look, element] of legend) {
    const number = looks.filter((other) => other === look).length;
    element.lastChild.textContent = count(number);
    element.classList.toggle("none", number === 0);
    element.setAttribute("aria-pressed", view.look === look);
  }
  const { closed, paused } = standingNow();
  byId("standing").textContent = closed ? "finished" : paused ? "paused" : "open";
  const step = steps[view.step];
  const subject = html("bdi", "", works[step.work]?.id ?? "");
  byId("caption").replaceChildren(html("b", "", words(step.kind)), " ", subject);
  byId("caption").title = moment(step.time);
  byId("slider").value = view.step;
  byId("slider").setAttribute("aria-valuetext", `position ${step.position}`);
  byId("position").value = step.position;
  for (const part of [graph, timeline, panel]) part.update();
}

function pause() {
  clearInterval(player);
  player = null;
  byId("play").textContent = "Play";
}

function play() {
  const stride = Math.ceil(steps.length / 150);
  if (view.step === steps.length - 1) goTo(0);
  byId("play").textContent = "Pause";
  player = setInterval(() => {
    goTo(view.step + stride);
    if (view.step === steps.length - 1) pause();
  }, 100);
}

function sayWhatIsLeftOut() {
  const states = Object.entries(data.leftOut.work);
  const hidden = states.reduce((sum, [, number]) => sum + number, 0);
  const byState = states.map(([state, number]) => `${count(number)} ${state}`).join(", ");
  const sentences = [
    hidden &&
      `This page shows and counts ${count(works.length)} of ${count(works.length + hidden)} work ` +
        `items, trouble first. It leaves out ${byState}, with their attempts and edges.`,
    data.leftOut.events && `The slider skips ${plural(data.leftOut.events, "event")}.`,
    data.drawing.moreEdges && `It draws all but ${plural(data.drawing.moreEdges, "edge")}.`,
  ].filter(Boolean);
  byId("left-out").hidden = sentences.length === 0;
  byId("left-out").textContent = `${sentences.join(" ")} The graphfold command has the rest.`;
}

function onControl(id, kind, action) {
  byId(id).addEventListener(kind, (event) => {
    pause();
    action(event.target);
  });
}

onControl("slider", "input", (slider) => goTo(slider.valueAsNumber));
onControl("position", "change", (box) =>
  goToPosition(box.value ? box.valueAsNumber : view.position),
);
onControl("back", "click", () => goTo(view.step - 1));
onControl("forward", "click", () => goTo(view.step + 1));
onControl("search", "input", (box) => {
  view.query = box.value.trim().toLowerCase();
  select(null);
});
byId("search").addEventListener("keydown", (event) => {
  if (event.key !== "Enter" || !view.matches?.size) return;
  const found = [...view.matches];
  const exact = !view.selected && found.find((work) => work.id.toLowerCase() === view.query);
  choose(exact || found[(found.indexOf(view.selected) + 1) % found.length]);
});
byId("play").addEventListener("click", () => (player ? pause() : play()));
document.addEventListener("keydown", (event) => event.key === "Escape" && select(null));

byId("slider").max = steps.length - 1;
byId("last").textContent = `of ${steps.at(-1).position}`;
sayWhatIsLeftOut();
goTo(steps.length - 1);
