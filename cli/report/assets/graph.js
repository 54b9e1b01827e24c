// The drawn graph, with zoom and pan.

function createGraph(select) {
  const EDGE_NAMES = {
    after: "input",
    each: "each",
    operator: "follow-up",
    replaces: "replaced by",
    child: "added by a run",
  };
  const READABLE = 0.55;
  const canvas = byId("graph");
  let worldWidth, worldHeight, edges, unitOf, shapes;
  const camera = { x: 0, y: 0, scale: 1, fitted: true };
  const agentOf = (work) => [...visible(work.agent)].slice(0, 30).join("");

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

  /** How many items the frame stands for, drawn or not. */
  function frameTitle(unit, work) {
    const drawn = unit.cells.filter((cell) => rowOf(works[cell])).length;
    const notDrawn = notDrawnIn(unit);
    const title = `${count(drawn + notDrawn)} × ${agentOf(work)}`;
    return notDrawn ? `${title}, ${count(drawn)} drawn` : title;
  }

  function update() {
    const { related, litEdges } = neighboursOf(view.selected);
    for (const work of works) {
      const { element, mark, note } = shapes[work.number];
      const look = lookOf(work);
      const classes = ["work", look];
      if (work.isGroup) classes.push("group");
      if (look !== "failed" && work.firstFailure <= view.position) classes.push("had-failure");
      if (work === view.selected) classes.push("selected");
      else if (related.has(work.number)) classes.push("related");
      if (view.matches) classes.push(view.matches.has(work) ? "match" : "faded");
      setClass(element, classes.join(" "));
      setText(mark, LOOKS.get(look)?.[0] ?? "");
      if (work.isGroup) setText(note, frameTitle(work.unit, work));
    }
    for (const unit of units.filter((unit) => unit.owner === null)) {
      const members = unit.cells.map((cell) => works[cell]);
      setClass(unit.element, members.some(rowOf) || notDrawnIn(unit) ? "block" : "block absent");
      setText(unit.title, frameTitle(unit, members[0]));
    }
    for (const edge of edges) {
      const isLit = litEdges.has(`${edge.source} ${edge.target} ${edge.kind}`);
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
    if (isSingleRun()) return 1;
    return clamp(Math.min((room.width - 48) / width, (room.height - 72) / height), 0.002, 1.15);
  }

  function centre(x, y, scale, fitted) {
    const room = canvas.getBoundingClientRect();
    const lift = isSingleRun() ? 0 : 10; // Clear of the buttons.
    aim(room.width / 2 - x * scale, room.height / 2 - lift - y * scale, scale, fitted);
  }

  const fit = () =>
    centre(worldWidth / 2, worldHeight / 2, fittingScale(worldWidth, worldHeight), true);

  function zoom(factor, x = canvas.clientWidth / 2, y = canvas.clientHeight / 2) {
    const scale = clamp(camera.scale * factor, fittingScale(worldWidth, worldHeight) / 2, 3);
    const change = scale / camera.scale;
    aim(x - (x - camera.x) * change, y - (y - camera.y) * change, scale);
  }

  /** On a phone, a whole graph can be too small for its labels. Then start at one item. */
  function aimAtFirst() {
    const isNarrow = canvas.clientWidth < 600;
    if (!isNarrow || !works.length || fittingScale(worldWidth, worldHeight) >= READABLE)
      return fit();
    const { x, y, height } = works[0].box;
    const scale = 0.8;
    aim(16 - x * scale, canvas.clientHeight / 2 - (y + Math.min(height, 200) / 2) * scale, scale);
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
    if (inSight && scale >= READABLE) return;
    centre(
      x + width / 2,
      y + height / 2,
      Math.min(Math.max(scale, 0.9), fittingScale(width, height)),
    );
  }

  /** Draws the data anew. The camera stays, unless it follows the whole graph. */
  function draw() {
    const isFirst = !edges;
    [worldWidth, worldHeight] = data.drawing.size;
    [edges, unitOf, shapes] = [table("DrawnEdge", data.drawing.edges), new Map(), []];
    for (const id of ["edges", "frames", "lit", "nodes", "edge-key"]) byId(id).replaceChildren();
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
    if (isFirst) aimAtFirst();
    else if (camera.fitted) fit();
  }

  onGestures(canvas, {
    zoom,
    drag: (dx, dy) => aim(camera.x + dx, camera.y + dy, camera.scale),
    click: (target) => select(works[target.closest("[data-work]")?.dataset.work] ?? null),
  });
  byId("zoom-in").addEventListener("click", () => zoom(1.5));
  byId("zoom-out").addEventListener("click", () => zoom(1 / 1.5));
  byId("zoom-fit").addEventListener("click", fit);
  onResize(byId("stage"), () => camera.fitted && fit());
  return { draw, update, reveal };
}
