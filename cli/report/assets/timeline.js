// A bar for each attempt and step, over time. Long stretches in which nothing ran are squeezed.

function createTimeline(choose, goTo) {
  const [MARGIN, AXIS, MAX_HEIGHT, STEPS_HEIGHT, MAX_STEPS] = [16, 22, 132, 36, 2000];
  const OUTCOME_LOOKS = new Map([
    ["running", "running"],
    ["completed", "completed"],
    ["skipped", "skipped"],
    ["waiting", "pending"],
    ["delivered", "superseded"],
    ["failed", "failed"],
    ["timeout", "failed"],
    ["outcome_unknown", "failed"],
    ["path_changed", "decision"],
    ["retryable_failed", "failed"],
  ]);
  const canvas = byId("timeline");
  const span = { from: 0, to: 0 };
  const [axis, attemptLayer, stepLayer] = [svg("g", {}), svg("g", {}), svg("g", {})];
  const leftOut = svg("path", { class: "left-out" }, svg("title", {}, "work that is not drawn"));
  const veil = svg("rect", { class: "veil" });
  const cursor = svg("line", { class: "cursor" });
  let offsets, breaks, bars, stepBars, stepsOf, stepsTop, leftOutTop, height;
  let [total, width] = [0, 1];
  const offsetAt = (position) => offsets[lastAtMost(stops, position)];
  const isTimed = (line) => line.step && line.step.took !== null;
  const xOf = (offset) => MARGIN + ((offset - span.from) / (span.to - span.from)) * width;
  const offsetOf = (x) => span.from + ((x - MARGIN) / width) * (span.to - span.from);

  /** Each stop's place on the axis. A lost attempt's end is only when it was found to be lost. */
  function squeeze() {
    const change = new Array(stops.length).fill(0);
    for (const { begin, end, outcome } of attempts) {
      if (outcome === "lost") continue;
      change[lastAtMost(stops, begin)] += 1;
      if (end !== null) change[lastAtMost(stops, end)] -= 1;
    }
    for (const [first, last] of data.leftOut.busy) {
      change[first] += 1;
      change[last] -= 1;
    }
    let open = 0;
    const gaps = stops.slice(1).map((stop, i) => ({
      length: stop.time - stops[i].time,
      isIdle: (open += change[i]) === 0,
    }));
    const busy = gaps.reduce((sum, gap) => sum + (gap.isIdle ? 0 : gap.length), 0);
    const isLong = (gap) => gap.isIdle && gap.length > Math.max(busy / 4, 0.25);
    const squeezed = Math.max(busy, 0.01) / Math.max(12, gaps.filter(isLong).length * 2);
    const found = { offsets: [0], breaks: [] };
    for (const gap of gaps) {
      const from = found.offsets.at(-1);
      found.offsets.push(from + (isLong(gap) ? squeezed : gap.length));
      if (isLong(gap)) found.breaks.push({ from, to: from + squeezed, length: gap.length });
    }
    return found;
  }

  function offsetAtTime(time) {
    const stop = Math.max(0, lastAtMost(stops, time, (each) => each.time));
    const offset = offsets[stop] + Math.max(0, time - stops[stop].time);
    return Math.min(offset, offsets[stop + 1] ?? total);
  }

  /** Draws bars, sorted by `begin`, in as many lanes as they need. Returns the height they take. */
  function drawBars(layer, list, top, room, tallest) {
    const ends = [];
    for (const bar of list) {
      const free = ends.findIndex((end) => end <= bar.begin);
      bar.lane = free < 0 ? ends.length : free;
      ends[bar.lane] = bar.end ?? Infinity;
    }
    const lane = Math.min(tallest, room / Math.max(1, ends.length));
    layer.replaceChildren();
    for (const bar of list) {
      const y = top + bar.lane * lane;
      bar.rect = svg("rect", { y, height: lane * (lane > 4 ? 0.86 : 1), rx: 2 });
      const owner = works[bar.work] ? { "data-owner": bar.work } : {};
      bar.element = layer.appendChild(svg("g", owner, svg("title", {}, bar.title), bar.rect));
      if (lane >= 14) bar.text = bar.element.appendChild(svg("text", { y: y + lane / 2 + 2.5 }));
    }
    return Math.max(tallest, ends.length * lane);
  }

  function attemptBar(attempt) {
    const { number, begin, end, outcome } = attempt;
    const work = works[attempt.work];
    const what = work ? `${work.id}, attempt ${number}` : `supervisor, turn ${number}`;
    const ending =
      end === null
        ? "no end in the log"
        : `${words(outcome)} after ${duration(timeAt(end) - timeAt(begin))}`;
    const [from, to] = [offsetAt(begin), end === null ? total : offsetAt(end)];
    const name = visible(work?.id ?? "supervisor");
    return { ...attempt, from, to, name, title: `${what}: ${ending}` };
  }

  function stepBar(work, line) {
    const { name, took, tries } = line.step;
    const [begin, end] = [line.time - took, line.time];
    const title = `${work.id}, ${line.title}: try ${tries}, took ${duration(took)}`;
    const [from, to] = [offsetAtTime(begin), offsetAtTime(end)];
    return { work: work.number, line, begin, end, from, to, name: visible(name), title };
  }

  /** The latest steps of the chosen item, or else of all. */
  function drawSteps() {
    stepsOf = view.selected;
    stepBars = (stepsOf ? [stepsOf] : works)
      .flatMap((work) => work.lines.filter(isTimed).map((line) => stepBar(work, line)))
      .sort((a, b) => a.begin - b.begin)
      .slice(-MAX_STEPS);
    drawBars(stepLayer, stepBars, stepsTop, STEPS_HEIGHT, 18);
    stepBars.forEach(placeBar);
  }

  /** Draws the data anew. A zoomed view keeps its span. */
  function draw() {
    const isWhole = span.to - span.from >= total * 0.999;
    ({ offsets, breaks } = squeeze());
    total = offsets.at(-1) || 1;
    if (isWhole || span.to > total) Object.assign(span, { from: 0, to: total });
    const stepsHeight = works.some((work) => work.lines.some(isTimed)) ? STEPS_HEIGHT + 4 : 0;
    bars = attempts.map(attemptBar);
    leftOutTop = 6 + drawBars(attemptLayer, bars, 6, MAX_HEIGHT - stepsHeight, 20);
    stepsTop = leftOutTop + (data.leftOut.busy.length ? 10 : 0) + 4;
    height = stepsTop + stepsHeight + AXIS - 2;
    canvas.setAttribute("height", height);
    veil.setAttribute("height", height - AXIS);
    cursor.setAttribute("y2", height - AXIS);
    [stepBars, stepsOf] = [[], undefined];
    place();
  }

  function drawAxis() {
    axis.replaceChildren();
    const label = (x, text, className = "") =>
      svg("text", { x, y: height - 7, class: className }, text);
    const rough = ((span.to - span.from) / width) * 110;
    const power = 10 ** Math.floor(Math.log10(rough));
    const interval = power * [1, 2, 5, 10].find((factor) => factor * power >= rough);
    const taken = [];
    for (const gap of breaks.filter((gap) => gap.to > span.from && gap.from < span.to)) {
      const [left, right] = [xOf(gap.from), xOf(gap.to)];
      axis.append(
        svg("rect", { class: "gap", x: left, width: right - left, height: height - AXIS }),
      );
      const middle = (left + right) / 2;
      if (middle - (taken.at(-1) ?? -Infinity) < 80) continue;
      taken.push(middle);
      axis.append(label(middle, `${duration(gap.length)} gap`, "gap"));
    }
    // After a gap, time counts from its end.
    const starts = [0, ...breaks.map((gap) => gap.to)];
    starts.forEach((start, number) => {
      const end = Math.min(breaks[number]?.from ?? total, span.to);
      let tick = Math.max(number ? 1 : 0, Math.ceil((span.from - start) / interval));
      for (; start + tick * interval <= end; tick += 1) {
        const x = xOf(start + tick * interval);
        if (x > width || taken.some((middle) => Math.abs(middle - x) < 60)) continue;
        const digits = clamp(Math.ceil(Math.log10(tick)) + 1, 3, 12);
        const text = `${number ? "+" : ""}${duration(tick * interval, digits)}`;
        axis.append(svg("line", { x1: x, x2: x, y2: height - AXIS }), label(x, tick ? text : "0"));
      }
    });
  }

  function placeBar(bar) {
    const left = clamp(xOf(bar.from), -9, width + 99);
    const length = Math.max(2, clamp(xOf(bar.to), -9, width + 99) - left - 1);
    bar.rect.setAttribute("x", left);
    bar.rect.setAttribute("width", length);
    if (!bar.text) return;
    const [letters, room] = [[...bar.name], Math.floor((length - 8) / 6.7)];
    const cut = room < 5 ? "" : `…${letters.slice(1 - room).join("")}`;
    bar.text.setAttribute("x", Math.max(left, 0) + 5);
    bar.text.textContent = letters.length <= room ? bar.name : cut;
  }

  function place() {
    width = Math.max(1, canvas.clientWidth - 2 * MARGIN);
    for (const list of [bars, stepBars]) list.forEach(placeBar);
    const x = (stop) => clamp(xOf(offsets[stop]), -9, width + 99);
    const stroke = ([first, last]) => `M${x(first)} ${leftOutTop + 5}H${x(last)}`;
    leftOut.setAttribute("d", data.leftOut.busy.map(stroke).join(""));
    drawAxis();
  }

  function update() {
    if (stepsOf !== view.selected) drawSteps();
    for (const { element, line, work } of stepBars) {
      const look = isDropped(line) ? "dropped" : line.category ? "failed" : "completed";
      const faded = view.matches && !view.matches.has(works[work]) ? " faded" : "";
      setClass(element, `step ${look}${faded}`);
    }
    for (const bar of bars) {
      const isOpen = bar.begin <= view.position && view.position < (bar.end ?? Infinity);
      const look = isOpen ? "running" : (OUTCOME_LOOKS.get(bar.outcome) ?? "stopped");
      const work = works[bar.work];
      const selected = work && work === view.selected ? " selected" : "";
      const faded = view.matches && !view.matches.has(work) ? " faded" : "";
      setClass(bar.element, `bar ${look}${selected}${faded}`);
    }
    const x = clamp(xOf(offsets[view.stop]), -9, width + 99);
    cursor.setAttribute("transform", `translate(${x} 0)`);
    veil.setAttribute("x", x);
    veil.setAttribute("width", view.stop === stops.length - 1 ? 0 : width + 99 - x);
  }

  function show(from, length) {
    span.from = clamp(from, 0, total - length);
    span.to = span.from + length;
    place();
    update();
  }

  canvas.append(axis, attemptLayer, leftOut, stepLayer, veil, cursor);
  onGestures(canvas, {
    zoom(factor, x) {
      const length = clamp((span.to - span.from) / factor, total / 1e5, total);
      show(offsetOf(x) - ((x - MARGIN) / width) * length, length);
    },
    drag: (dx) => show(offsetOf(MARGIN - dx), span.to - span.from),
    click(target, event) {
      const work = works[target.closest("[data-owner]")?.dataset.owner];
      const offset = offsetOf(event.clientX - canvas.getBoundingClientRect().left);
      if (work) choose(work);
      else goTo(lastAtMost(offsets, offset, (value) => value));
    },
  });
  onResize(byId("stage").parentNode, () => show(span.from, span.to - span.from));
  return { draw, update };
}
