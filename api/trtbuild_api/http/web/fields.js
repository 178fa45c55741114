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
  overlap: "Tile overlap",
  rect: "Pad only to the stride",
  secondary: "Second engine",
  secondary_classes: "Classes for the second engine",
  shapes: "Input shapes",
  std: "Standard deviation",
  target: "Target GPU",
  tile: "Tile size",
};

// How the server's errors speak of the fields that they do not name.
const SUBJECTS = { name: /^The name |is not a valid name/, tags: /is not a valid tag/, size: /^The size | in size is /, classes: /model's class names/ };
const PHRASES = [
  [": Input should", " should"],
  [/, unable to parse string as an? \w+/, ""],
  ["needs calibration: a folder or a zip of images, or of tensors,", "needs “Sample images or tensors”"],
  [/Give calibration (images|tensors)/, "Build it again, and under “Sample images or tensors” give $1"],
];

export const rephrased = (text) => PHRASES.reduce((done, phrase) => done.replace(...phrase), text);
const spelled = (name) => name[0].toUpperCase() + name.slice(1).replaceAll("_", " ");
const labelOf = (name) => LABELS[name] ?? spelled(name);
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
  Object.assign(control, { id, name }).setAttribute("aria-describedby", `${id}-error ${id}-help`);
  return element(
    "div",
    { className: "field" },
    element("label", { htmlFor: id }, labelOf(name), LABELS[name] && element("code", {}, ` ${name}`)),
    control,
    element("p", { id: `${id}-error`, className: "error", role: "alert" }),
    element("small", { id: `${id}-help` }, help.join(" ")),
  );
}

// Throws for the first number that its field does not take.
export function checkFields(form) {
  const control = [...form.querySelectorAll("[type=number]")].find(({ validity }) => !validity.valid);
  if (!control) return;
  const { name, min, max, step } = control;
  const range = min && max ? ` from ${min} to ${max}` : min ? `, ${min} or more` : max ? `, ${max} or less` : "";
  throw Object.assign(new Error(`${labelOf(name)} must be a ${step === "any" ? "" : "whole "}number${range}.`), { control });
}

// The server calls an option by its name in the API. This gives the error the form's labels instead, and the `control`
// of the first. A name that is also a plain word counts only where it starts a fault or is given a value.
export function inPageWords(error, form) {
  if (error.status !== 422 && error.status !== 413) return error;
  const controlOf = (name) => form.querySelector(`.field:not([hidden]) [name="${name}"]`);
  const faults = error.message.replace(/^Invalid build options:\s+- /, "").replaceAll(/(^|; )query\./g, "\n  - ").split("\n  - ").filter(Boolean);
  const named = [];
  const reword = (whole, name, equals, at) => {
    if (!name || !controlOf(name) || !(at === 0 || equals || name.includes("_"))) return whole;
    named.push(controlOf(name));
    return at === 0 ? `${labelOf(name)}${equals ? " " : ""}` : `“${labelOf(name)}”${equals ? " set to " : ""}`;
  };
  // What is in quotes is the user's own text.
  const lines = faults.map((fault) => fault.replaceAll(/(?<!\w)'[^']*'|(?<![\w./-])([a-z_]+)(=)?/g, reword)).map(rephrased);
  // A build's options are all refused at once, before any file is read. Other faults only mention options.
  const isAboutField = /^(Invalid build options|query\.)/.test(error.message) || named[0]?.name === error.message.match(/^\w*/)[0];
  const subject = Object.keys(SUBJECTS).find((name) => SUBJECTS[name].test(error.message));
  const control = isAboutField ? named[0] : subject && controlOf(subject);
  return Object.assign(new Error([...new Set(lines)].join("\n")), { control });
}
