// Building and updating elements. Strings become text nodes, so nothing from the log is markup.
// The console uses these too.

const SVG = document.querySelector("svg").namespaceURI;

// What the command escapes, and the two spaces that have no width.
const UNSAFE = new RegExp(`(${UNSAFE_CHARACTERS}|[\\u200b\\u2060])`, "gu");

function escaped(character) {
  const short = { "\t": "\\t", "\n": "\\n", "\r": "\\r" }[character];
  const code = character.charCodeAt(0);
  const [letter, digits] = code < 256 ? ["x", 2] : ["u", 4];
  return short ?? `\\${letter}${code.toString(16).padStart(digits, "0")}`;
}

/** The text with controls and the marks that reorder text spelled out. */
const visible = (text) => text.replace(UNSAFE, escaped);

/** As `visible`, with each escape marked, so that it differs from a backslash in the text. */
function textNodes(text, keepsLines) {
  return text.split(UNSAFE).flatMap((part, index) => {
    if (index % 2 === 0 || (keepsLines && part === "\n")) return part ? [part] : [];
    const mark = document.createElement("span");
    mark.className = "escape";
    mark.textContent = escaped(part);
    return [mark];
  });
}

/** Children that are empty, null or false are left out. */
function html(tag, className, ...children) {
  const element = document.createElement(tag);
  if (className) element.className = className;
  for (const child of children.filter(Boolean)) {
    element.append(...(typeof child === "string" ? textNodes(child, tag === "pre") : [child]));
  }
  return element;
}

function withAttributes(element, attributes) {
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  return element;
}

function svg(tag, attributes, ...children) {
  const element = document.createElementNS(SVG, tag);
  element.append(...children.map((child) => (typeof child === "string" ? visible(child) : child)));
  return withAttributes(element, attributes);
}

function setClass(element, className) {
  if (element.getAttribute("class") !== className) element.setAttribute("class", className);
}

/** Names an element among its siblings, for `patch`. */
const keyed = (key, element) => withAttributes(element, { "data-key": key });

/**
 * Gives `parent` these children, and keeps each element that has the same tag and key as before.
 * So focus, a press, an open disclosure and a scrolled box all outlive an update. What is
 * inside an element with `data-kept` is left as it is.
 */
function patch(parent, children) {
  const keyOf = (node) => `${node.nodeName} ${node.dataset?.key ?? ""}`;
  const spare = new Map();
  for (const node of parent.childNodes) {
    if (!spare.has(keyOf(node))) spare.set(keyOf(node), []);
    spare.get(keyOf(node)).push(node);
  }
  const nodes = children.map((wanted) => {
    const node = spare.get(keyOf(wanted))?.shift();
    return node ? copyInto(node, wanted) : wanted;
  });
  for (const node of [...spare.values()].flat()) node.remove();
  nodes.forEach((node, index) => {
    if (parent.childNodes[index] !== node) parent.insertBefore(node, parent.childNodes[index]);
  });
}

function copyInto(node, wanted) {
  if (node.nodeType === Node.TEXT_NODE) {
    if (node.data !== wanted.data) node.data = wanted.data;
    return node;
  }
  for (const name of node.getAttributeNames()) {
    if (name !== "open" && !wanted.hasAttribute(name)) node.removeAttribute(name);
  }
  for (const { name, value } of wanted.attributes) {
    if (node.getAttribute(name) !== value) node.setAttribute(name, value);
  }
  for (const handler of ["onclick", "onsubmit"]) node[handler] = wanted[handler];
  if (!node.hasAttribute("data-kept")) patch(node, [...wanted.childNodes]);
  return node;
}

const count = (number) => number.toLocaleString("en");
const plural = (number, noun) => `${count(number)} ${noun}${number === 1 ? "" : "s"}`;
const words = (name) => name.replaceAll("_", " ");
const clamp = (value, least, most) => Math.min(most, Math.max(least, value));

function moment(time) {
  const date = new Date(time * 1000);
  return isNaN(date) ? `${time} s` : date.toISOString().replace("T", " ").replace("Z", " UTC");
}

function duration(seconds, digits = 3) {
  const units = [
    ["d", 86400],
    ["h", 3600],
    ["min", 60],
    ["s", 1],
    ["ms", 0.001],
  ];
  const [unit, size] = units.find(([, size]) => seconds >= size) ?? units.at(-1);
  return `${Number((seconds / size).toPrecision(digits))} ${unit}`;
}
