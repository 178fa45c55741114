// The query parameters of predict, as controls that start at the engine's built values.

import { $, element } from "./dom.js";
import { field } from "./fields.js";

const SLIDERS = ["conf", "iou"];
const MAIN = [...SLIDERS, "max_det", "classes", "tile"];
const OF_CLASSIFIERS = ["conf", "max_det", "classes", "size"];

const controls = () => [...$("thresholds").elements].filter(({ name }) => name);
const moved = new Set();

export function setUpThresholds({ paths }) {
  for (const { name, schema, description, in: place } of paths["/v1/engines/{ref}/predict"].post.parameters) {
    if (place !== "query" || name === "render") continue;
    const slider = SLIDERS.includes(name) ? element("input", { type: "range", max: 1, step: 0.01 }) : undefined;
    const made = field("try", name, { description, ...schema.anyOf?.[0], ...schema }, slider);
    slider?.before(element("output", { ariaHidden: "true" }));
    slider?.addEventListener("input", () => {
      moved.add(slider);
      slider.previousSibling.value = slider.value;
    });
    $(MAIN.includes(name) ? "main-thresholds" : "more-thresholds").append(made);
  }
}

// Without a head plan NMS is built in, and a request can only filter what it leaves.
export function resetThresholds({ task, options, head, head_outputs: headOutputs }) {
  const classifies = task === "classify";
  const shown = classifies ? OF_CLASSIFIERS : options.nms === "none" ? ["size"] : null;
  const built = shown ? { conf: 0 } : options;
  const fixed = !headOutputs ? ["iou", "agnostic"] : head?.end_to_end ? ["iou"] : [];
  moved.clear();
  for (const control of controls()) {
    const { name } = control;
    control.parentNode.hidden = shown ? !shown.includes(name) : fixed.includes(name);
    if (SLIDERS.includes(name)) {
      control.min = headOutputs ? 0 : Math.ceil(100 * (built[name] ?? 0) - 1e-9) / 100;
      control.value = control.previousSibling.value = built[name] ?? 0;
    } else control.value = "";
  }
  $("try-max_det").placeholder = built.max_det ?? "";
  $("try-classes").placeholder = "all";
  $("try-tile").placeholder = "no tiles";
}

// Only what the user has set, so the rest stays exactly as it was built.
export function thresholdQuery() {
  const given = controls().filter((control) => (control.type === "range" ? moved.has(control) : control.value.trim()));
  return new URLSearchParams(given.map(({ name, value }) => [name, value.trim()]));
}
