// A form field for an option in the server's schema, which supplies its choices, limits and help.

import { element } from "./dom.js";

// An option that is not here is labelled by its own name.
const LABELS = {
  agnostic: "Suppress across classes",
  channels: "Channel order",
  conf: "Minimum score",
  divide_by: "Divide pixels by",
  family: "Architecture",
  fit: "Fit images by",
  flavor: "TensorRT flavour",
  input: "Input format",
  inputs: "Input nodes",
  iou: "Overlap limit",
  max_batch: "Largest batch",
  max_candidates: "NMS candidates",
  max_det: "Maximum results",
  max_size: "Largest size",
  min_agreement: "Minimum agreement",
  min_size: "Smallest size",
  multi_label: "Several classes for a box",
  names: "Class names",
  nms: "Duplicate removal",
  opt_batch: "Usual batch",
  outputs: "Output nodes",
  rect: "Pad only to the stride",
  shapes: "Input shapes",
  std: "Standard deviation",
  target: "Target GPU",
};

const spelled = (name) => name[0].toUpperCase() + name.slice(1).replaceAll("_", " ");
const worded = (value) => (typeof value === "boolean" ? (value ? "yes" : "no") : String(value));

// A choice that equals the default is still sent, because a bundle's own value may differ.
function controlFor(name, { type, enum: values, minimum = "", maximum = "" }) {
  const choices = type === "boolean" ? [true, false] : values;
  const option = (value) => element("option", { value }, worded(value));
  if (choices) return element("select", {}, element("option", { value: "" }, "default"), ...choices.map(option));
  if (name === "names") return element("textarea", { rows: 2 });
  if (type !== "number" && type !== "integer") return element("input", { autocapitalize: "off", spellcheck: false });
  return element("input", { type: "number", min: minimum, max: maximum, step: type === "number" ? "any" : 1 });
}

export function field(formId, name, schema, control = controlFor(name, schema)) {
  const id = `${formId}-${name}`;
  const help = [schema.description, schema.default != null && `Default: ${worded(schema.default)}.`].filter(Boolean);
  Object.assign(control, { id, name }).setAttribute("aria-describedby", `${id}-help`);
  return element(
    "div",
    { className: "field" },
    element("label", { htmlFor: id }, LABELS[name] ?? spelled(name), LABELS[name] && element("code", {}, ` ${name}`)),
    control,
    element("small", { id: `${id}-help` }, help.join(" ")),
  );
}
