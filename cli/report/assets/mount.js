// This script and those after it are the body of `mountReport(root, data, links)`.

const byId = (id) => root.querySelector(`#${id}`);
// Ends whatever listens outside `root`.
const mounted = new AbortController();
const onWindow = (kind, listener) => addEventListener(kind, listener, { signal: mounted.signal });

function onResize(element, listener) {
  const observer = new ResizeObserver(listener);
  observer.observe(element);
  mounted.signal.addEventListener("abort", () => observer.disconnect());
}
