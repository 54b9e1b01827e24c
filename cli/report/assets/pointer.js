// Mouse, wheel and touch gestures on a drawing.

/**
 * Calls `drag` with each move, `zoom` with a factor and a place in the element for a wheel or a
 * pinch, and `click` if one pointer was pressed and hardly moved.
 */
function onGestures(element, { drag, zoom, click }) {
  const pressed = new Map();
  let clicked = null;

  function zoomAt(factor, x, y) {
    const { left, top } = element.getBoundingClientRect();
    zoom(factor, x - left, y - top);
  }

  /** The middle of the pressed pointers, and the distance between the first two. */
  function measure() {
    const [a, b = a] = pressed.values();
    return { x: (a.x + b.x) / 2, y: (a.y + b.y) / 2, apart: Math.hypot(a.x - b.x, a.y - b.y) };
  }

  element.addEventListener("pointerdown", (event) => {
    if (event.button !== 0) return;
    if (event.isPrimary) pressed.clear();
    pressed.set(event.pointerId, { x: event.clientX, y: event.clientY });
    clicked = pressed.size === 1 ? event.target : null;
  });
  element.addEventListener("pointermove", (event) => {
    if (!event.buttons) pressed.delete(event.pointerId);
    const from = pressed.get(event.pointerId);
    if (!from) return;
    const slack = event.pointerType === "touch" ? 10 : 4;
    if (clicked && Math.hypot(event.clientX - from.x, event.clientY - from.y) < slack) return;
    clicked = null;
    element.setPointerCapture(event.pointerId);
    const before = measure();
    pressed.set(event.pointerId, { x: event.clientX, y: event.clientY });
    const after = measure();
    drag(after.x - before.x, after.y - before.y);
    if (before.apart && after.apart) zoomAt(after.apart / before.apart, after.x, after.y);
  });
  element.addEventListener("pointerup", (event) => {
    if (pressed.delete(event.pointerId) && clicked) click(clicked, event);
  });
  element.addEventListener("pointercancel", (event) => pressed.delete(event.pointerId));
  const turned = (event) => {
    event.preventDefault();
    const pixels = event.deltaY * (event.deltaMode ? 30 : 1);
    zoomAt(Math.exp(-pixels / (event.ctrlKey ? 100 : 400)), event.clientX, event.clientY);
  };
  element.addEventListener("wheel", turned, { passive: false });
}
