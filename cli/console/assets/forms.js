// Forms made from JSON Schemas. A control has an `element`, and a `read` that gives JSON text, so
// that a long number is sent as it was typed. For what is left blank it gives undefined.

let controlsMade = 0;

function controlFor(schema, whole = schema, isRequired = true, depth = 0) {
  if (schema === null) return freeControl();
  const target = schema.$ref && whole.$defs?.[schema.$ref.split("/").pop()];
  if (target) schema = { ...target, ...schema };
  const kinds = schema.anyOf?.filter((kind) => kind.type !== "null");
  if (kinds?.length === 1) {
    const inner = controlFor({ default: schema.default, ...kinds[0] }, whole, false, depth + 1);
    const blank = isRequired || (schema.default ?? null) !== null ? "null" : undefined;
    return { ...inner, read: () => inner.read() ?? blank };
  }
  const required = isRequired ? { required: "" } : {};
  const values = schema.enum ?? ("const" in schema ? [schema.const] : null);
  if (values) return choiceControl(values, schema.default, required);
  if (schema.type === "boolean") return choiceControl([true, false], schema.default, required);
  if (["integer", "number"].includes(schema.type)) return numberControl(schema, required);
  if (schema.type === "string") return textControl(schema, required, depth);
  // Fields of an object that may be absent could not be both required and left blank.
  if (schema.properties && isRequired && depth < 4) return objectControl(schema, whole, depth);
  if (schema.type === "array" && schema.items?.type === "string" && !schema.items.enum) {
    return linesControl(schema, isRequired);
  }
  return jsonControl(schema, required);
}

const nameOf = (value) =>
  typeof value === "boolean"
    ? value
      ? "Yes"
      : "No"
    : typeof value === "string"
      ? value
      : JSON.stringify(value);

function choiceControl(values, preset, required) {
  const options = values.map((value) => [JSON.stringify(value), nameOf(value)]);
  if (values.length > 4 || !("required" in required)) {
    const element = choice(
      required,
      [["", ""], ...options],
      JSON.stringify(preset ?? undefined) ?? "",
    );
    return { element, read: () => element.value || undefined };
  }
  const name = `choice-${++controlsMade}`;
  const radio = ([value, text]) => {
    const control = input({ type: "radio", name, value, ...required });
    control.checked = value === JSON.stringify(preset);
    return html("label", "option", control, own(text));
  };
  const element = html("div", "options", ...options.map(radio));
  return { element, isGroup: true, read: () => element.querySelector(":checked")?.value };
}

const defined = (attributes) =>
  Object.fromEntries(Object.entries(attributes).filter(([, value]) => (value ?? null) !== null));

function numberControl(schema, required) {
  const step = schema.type === "integer" ? 1 : "any";
  const bounds = defined({ min: schema.minimum, max: schema.maximum, value: schema.default });
  const element = input({ type: "number", step, ...bounds, ...required });
  const exact = (text) => String(/^-?\d+$/.test(text) ? BigInt(text) : Number(text));
  return { element, read: () => (element.value ? exact(element.value) : undefined) };
}

function textControl(schema, required, depth) {
  const lengths = defined({ minlength: schema.minLength, maxlength: schema.maxLength });
  const mayBeEmpty = schema.default === "" || Boolean(schema.default);
  const kind = schema.format === "date" ? { type: "date" } : { rows: depth ? 1 : 2, dir: "auto" };
  const element = input({ ...kind, ...lengths, ...required }, kind.type ? "input" : "textarea");
  element.value = schema.default ?? "";
  const read = () => (element.value || mayBeEmpty ? JSON.stringify(element.value) : undefined);
  return { element, read };
}

function linesControl(schema, isRequired) {
  const element = input({ rows: 2, placeholder: "One on each line" }, "textarea");
  element.value = (schema.default ?? []).join("\n");
  const lines = () => element.value.split("\n").filter(Boolean);
  const isGiven = () => element.value || isRequired || schema.default;
  return { element, read: () => (isGiven() ? JSON.stringify(lines()) : undefined) };
}

function checkJson(element, isWanted = true) {
  try {
    if (isWanted && element.value) JSON.parse(element.value);
    element.setCustomValidity("");
  } catch (error) {
    element.setCustomValidity(`This is not JSON: ${error.message}`);
  }
}

function jsonControl(schema, required) {
  const placeholder = schema.type ? `JSON: ${schema.type}` : "JSON";
  const element = input({ rows: 2, class: "code", placeholder, ...required }, "textarea");
  element.value = JSON.stringify(schema.default ?? undefined) ?? "";
  element.addEventListener("input", () => checkJson(element));
  return { element, read: () => element.value || undefined };
}

/** For a value of no known type. */
function freeControl(label = "Answer") {
  const text = input({ rows: 2, required: "", dir: "auto", "aria-label": label }, "textarea");
  const isJson = input({ type: "checkbox" });
  const element = html(
    "div",
    "free",
    text,
    html("label", "check", isJson, "This is JSON, not text"),
  );
  element.addEventListener("input", () => checkJson(text, isJson.checked));
  const read = () => (isJson.checked ? text.value : JSON.stringify(text.value));
  return { element, isGroup: true, read };
}

function fieldOf(title, { element, isGroup }, hint) {
  if (!isGroup) return labelled(title, element, hint);
  return html(
    "fieldset",
    "field",
    html("legend", "", title),
    element,
    hint && html("small", "", hint),
  );
}

function objectControl(schema, whole, depth) {
  const fields = Object.entries(schema.properties).map(([name, inner]) => {
    const isRequired = schema.required?.includes(name) ?? false;
    const control = controlFor(inner, whole, isRequired, depth + 1);
    const title = `${inner.title || capital(words(name) || " ")}${isRequired ? "" : " (optional)"}`;
    return { name, control, element: fieldOf(title, control, inner.description) };
  });
  function read() {
    const given = fields.map(({ name, control }) => [JSON.stringify(name), control.read()]);
    return `{${given
      .filter(([, text]) => text)
      .map((pair) => pair.join(": "))
      .join(", ")}}`;
  }
  const element = html("div", "fields", ...fields.map((field) => field.element));
  return { element, isGroup: true, read };
}

// Enter makes a new line in a text box, so Ctrl with it submits.
addEventListener("keydown", (event) => {
  if (event.key !== "Enter" || !(event.ctrlKey || event.metaKey) || !event.target.form) return;
  event.preventDefault(); // Firefox would go on to submit the dialog that this opens.
  if (!event.repeat) event.target.form.requestSubmit();
});
