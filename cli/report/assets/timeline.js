// One bar for each attempt, over time. Long stretches in which nothing ran are squeezed.

function createTimeline(choose, goTo) {
  const [MARGIN, AXIS, MAX_HEIGHT] = [16, 22, 132];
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
  const { offsets, breaks } = squeeze();
  const total = offsets.at(-1) || 1;
  const span = { from: 0, to: total };
  const offsetAt = (position) => offsets[lastAtMost(stops, position)];
  const bars = attempts.map((attempt) => ({
    ...attempt,
    from: offsetAt(attempt.begin),
    to: attempt.end === null ? total : offsetAt(attempt.end),
  }));
  const laneCount = packLanes();
  const laneHeight = Math.min(20, MAX_HEIGHT / laneCount);
  const height = Math.max(20, laneCount * laneHeight) + AXIS + 8;
  const axis = svg("g", {});
  const veil = svg("rect", { class: "veil", height: height - AXIS });
  const cursor = svg("line", { class: "cursor", y2: height - AXIS });
  let width = 1;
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

  function packLanes() {
    const ends = [];
    for (const bar of bars) {
      const free = ends.findIndex((end) => end < bar.begin);
      bar.lane = free < 0 ? ends.length : free;
      ends[bar.lane] = bar.end ?? Infinity;
    }
    return Math.max(1, ends.length);
  }

  function drawBar(bar, number) {
    const work = works[bar.work];
    const what = work ? `${work.id}, attempt ${bar.number}` : `supervisor, turn ${bar.number}`;
    const ending =
      bar.end === null
        ? "no end in the log"
        : `${words(bar.outcome)} after ${duration(timeAt(bar.end) - timeAt(bar.begin))}`;
    const y = 6 + bar.lane * laneHeight;
    bar.name = visible(work?.id ?? "supervisor");
    bar.rect = svg("rect", { y, height: laneHeight * (laneHeight > 4 ? 0.86 : 1), rx: 2 });
    bar.element = svg(
      "g",
      { "data-bar": number },
      svg("title", {}, `${what}: ${ending}`),
      bar.rect,
    );
    if (laneHeight >= 14)
      bar.text = bar.element.appendChild(svg("text", { y: y + laneHeight / 2 + 2.5 }));
    canvas.append(bar.element);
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

  function place() {
    width = Math.max(1, canvas.clientWidth - 2 * MARGIN);
    for (const bar of bars) {
      const left = clamp(xOf(bar.from), -9, width + 99);
      const length = Math.max(2, clamp(xOf(bar.to), -9, width + 99) - left - 1);
      bar.rect.setAttribute("x", left);
      bar.rect.setAttribute("width", length);
      if (!bar.text) continue;
      const [letters, room] = [[...bar.name], Math.floor((length - 8) / 6.7)];
      const cut = room < 5 ? "" : `…${letters.slice(1 - room).join("")}`;
      bar.text.setAttribute("x", Math.max(left, 0) + 5);
      bar.text.textContent = letters.length <= room ? bar.name : cut;
    }
    drawAxis();
    update();
  }

  function update() {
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
  }

  canvas.setAttribute("height", height);
  canvas.append(axis);
  bars.forEach(drawBar);
  canvas.append(veil, cursor);
  onGestures(canvas, {
    zoom(factor, x) {
      const length = clamp((span.to - span.from) / factor, total / 1e5, total);
      show(offsetOf(x) - ((x - MARGIN) / width) * length, length);
    },
    drag: (dx) => show(offsetOf(MARGIN - dx), span.to - span.from),
    click(target, event) {
      const work = works[bars[target.closest("[data-bar]")?.dataset.bar]?.work];
      const offset = offsetOf(event.clientX - canvas.getBoundingClientRect().left);
      if (work) choose(work);
      else goTo(lastAtMost(offsets, offset, (value) => value));
    },
  });
  new ResizeObserver(place).observe(canvas.parentNode);
  return { update };
}
