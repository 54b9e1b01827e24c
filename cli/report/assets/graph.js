// The drawn graph, with zoom and pan.

function createGraph(select) {
  const EDGE_NAMES = {
    after: "input",
    each: "each",
    operator: "follow-up",
    replaces: "replaced by",
  };
  const canvas = byId("graph");
  const [worldWidth, worldHeight] = data.drawing.size;
  const units = data.drawing.units.map(named(["x", "y", "width", "height", "owner", "cells"]));
  const edges = data.drawing.edges.map(named(["from", "to", "kind", "since", "until", "path"]));
  const unitOf = new Map();
  const shapes = [];
  const camera = { x: 0, y: 0, scale: 1, fitted: true };
  const agentOf = (work) => [...work.agent].slice(0, 30).join("");

  function drawWork(work, isCell) {
    const { x, y, width, height } = work.box;
    const baseline = isCell ? 17 : 19;
    const mark = svg("text", { class: "mark", x: 14, y: baseline });
    const element = svg(
      "g",
      { transform: `translate(${x} ${y})`, "data-work": work.number },
      svg("title", {}, work.id),
      svg("rect", { width, height, rx: isCell ? 5 : 8 }),
      mark,
      svg("text", { class: "name", x: 26, y: baseline }, work.label),
    );
    let note = null;
    if (!isCell) {
      const place = work.isGroup ? { x: width - 10, y: baseline } : { x: 26, y: 35 };
      note = element.appendChild(svg("text", { class: "note", ...place }, agentOf(work)));
    }
    byId(work.isGroup ? "frames" : "nodes").append(element);
    shapes[work.number] = { element, mark, note };
  }

  function drawBlock(unit) {
    unit.title = svg("text", { class: "note", x: 10, y: 19 });
    unit.element = svg(
      "g",
      { transform: `translate(${unit.x} ${unit.y})` },
      svg("rect", { width: unit.width, height: unit.height, rx: 8 }),
      unit.title,
    );
    byId("frames").append(unit.element);
  }

  function setText(element, text) {
    if (element.textContent !== text) element.textContent = text;
  }

  /** Edges end at blocks, so the selected item's own neighbours in a block are outlined. */
  function neighboursOf(work) {
    const related = new Set();
    const litEdges = new Set();
    const inputs = work?.links.map((link) => ({ ...link, target: work.number })) ?? [];
    for (const { source, target, kind } of [...inputs, ...(work?.uses ?? [])].filter(holds)) {
      related.add(source).add(target);
      litEdges.add(`${unitOf.get(source)} ${unitOf.get(target)} ${kind}`);
    }
    return { related, litEdges };
  }

  function update() {
    const { related, litEdges } = neighboursOf(view.selected);
    const present = (members) => count(members.filter(rowOf).length);
    for (const work of works) {
      const { element, mark, note } = shapes[work.number];
      const look = lookOf(work);
      const classes = ["work", look];
      if (work.isGroup) classes.push("group");
      if (work === view.selected) classes.push("selected");
      else if (related.has(work.number)) classes.push("related");
      if (view.matches) classes.push(view.matches.has(work) ? "match" : "faded");
      setClass(element, classes.join(" "));
      setText(mark, LOOKS.get(look)?.[0] ?? "");
      if (work.isGroup) setText(note, `${present(work.items)} × ${agentOf(work)}`);
    }
    for (const unit of units.filter((unit) => unit.owner === null)) {
      const members = unit.cells.map((cell) => works[cell]);
      setClass(unit.element, members.some(rowOf) ? "block" : "block absent");
      setText(unit.title, `${present(members)} × ${agentOf(members[0])}`);
    }
    for (const edge of edges) {
      const isLit = litEdges.has(`${edge.from} ${edge.to} ${edge.kind}`);
      setClass(edge.element, `edge ${edge.kind}${holds(edge) ? "" : " absent"}`);
      const layer = byId(isLit ? "lit" : "edges");
      if (edge.element.parentNode !== layer) layer.append(edge.element);
    }
  }

  function aim(x, y, scale, fitted = false) {
    Object.assign(camera, { x, y, scale, fitted });
    byId("world").setAttribute("transform", `translate(${x} ${y}) scale(${scale})`);
    canvas.classList.toggle("far", scale < 0.35);
  }

  function fittingScale(width, height) {
    const room = canvas.getBoundingClientRect();
    return clamp(Math.min((room.width - 48) / width, (room.height - 72) / height), 0.002, 1.15);
  }

  function centre(x, y, scale, fitted) {
    const room = canvas.getBoundingClientRect();
    aim(room.width / 2 - x * scale, room.height / 2 - 10 - y * scale, scale, fitted);
  }

  const fit = () =>
    centre(worldWidth / 2, worldHeight / 2, fittingScale(worldWidth, worldHeight), true);

  function zoom(factor, x = canvas.clientWidth / 2, y = canvas.clientHeight / 2) {
    const scale = clamp(camera.scale * factor, fittingScale(worldWidth, worldHeight) / 2, 3);
    const change = scale / camera.scale;
    aim(x - (x - camera.x) * change, y - (y - camera.y) * change, scale);
  }

  /** Moves only if the item is out of sight or too small to read. */
  function reveal(work) {
    const { x, y, width, height } = work.box;
    const { scale } = camera;
    const [left, top] = [camera.x + x * scale, camera.y + y * scale];
    const inSight =
      Math.min(left, top) >= 0 &&
      left + width * scale <= canvas.clientWidth &&
      top + height * scale <= canvas.clientHeight;
    if (inSight && scale >= 0.55) return;
    centre(
      x + width / 2,
      y + height / 2,
      Math.min(Math.max(scale, 0.9), fittingScale(width, height)),
    );
  }

  units.forEach((unit, number) => {
    if (unit.owner === null) drawBlock(unit);
    else drawWork(works[unit.owner], false);
    for (const cell of unit.cells) drawWork(works[cell], true);
    for (const member of [unit.owner, ...unit.cells]) unitOf.set(member, number);
  });
  for (const edge of edges) edge.element = svg("path", { d: edge.path });
  canvas.style.setProperty("--thinning", clamp(Math.sqrt(60 / edges.length), 0.2, 1));
  for (const [kind, name] of Object.entries(EDGE_NAMES)) {
    if (!edges.some((edge) => edge.kind === kind)) continue;
    const sample = svg(
      "svg",
      { width: 26, height: 8 },
      svg("path", { class: `edge ${kind}`, d: "M0 4H25" }),
    );
    byId("edge-key").append(html("span", "", sample, name));
  }

  onPointer(canvas, {
    drag: (dx, dy) => aim(camera.x + dx, camera.y + dy, camera.scale),
    click: (target) => select(works[target.closest("[data-work]")?.dataset.work] ?? null),
  });
  onWheel(canvas, zoom);
  byId("zoom-in").addEventListener("click", () => zoom(1.5));
  byId("zoom-out").addEventListener("click", () => zoom(1 / 1.5));
  byId("zoom-fit").addEventListener("click", fit);
  new ResizeObserver(() => camera.fitted && fit()).observe(byId("stage"));
  return { update, reveal };
}
