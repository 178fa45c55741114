// One image's result: outlines as SVG, which stays sharp at any zoom, and a list of what was found.

import { showCaptions } from "./captions.js";
import { $, element, fill } from "./dom.js";
import { colour, paintMap, paintMasks } from "./masks.js";

const VISIBLE = 0.5;
const MOST_LISTED = 12;
// COCO's skeleton as chains of keypoints: the face, the left side, the right side, and across the trunk.
const LIMBS = [[[5, 3, 1, 0, 2, 4, 6], [1, 2]], [[9, 7, 5, 11, 13, 15]], [[10, 8, 6, 12, 14, 16]], [[5, 6], [11, 12]]];

export const whereItRan = (device) => (device === "cpu" ? "on the CPU, and not by the engine itself" : `on ${device}`);

// Any task's own fields are known by their form: a map is a PNG, and a vector is a list of numbers.
// With no result, it clears the last.
export function showResult({ width = 1, height = 1, detections = [], classes = [], probabilities, secondary, ...others } = {}) {
  const map = Object.values(others).find((value) => value?.png);
  if (map) paintMap(map, width, height, classes.find(({ name }) => /^_*background_*$/i.test(name))?.label);
  else paintMasks(detections, width, height);

  $("outlines").setAttribute("viewBox", `0 0 ${width} ${height}`);
  $("outlines").replaceChildren();
  for (const detection of detections.toReversed()) $("outlines").append(...outlinesOf(detection));

  const texts = detections.map((detection, index) => captionOf(detection, secondary?.[index]));
  const shares = (numbers) => numbers.map((value, i) => value / (i % 2 ? height : width));
  showCaptions(detections.map(({ box, corners, label, score }, index) => {
    const anchor = corners?.reduce((a, b) => (a[1] <= b[1] ? a : b)) ?? box.slice(0, 2);
    return { text: texts[index], colour: colour(label), score, box: shares(box), anchor: shares(anchor) };
  }));

  const found = detections.length > MOST_LISTED ? tally(detections) : detections.map(({ label }, index) => [texts[index], label]);
  const chips = [...Object.entries(others).map(([name, value]) => [summaryOf(name, value), 0]), ...found];
  fill($("detections"), chips.filter(([text]) => text), ([text, label]) => coloured(element("li", {}, text), label));
  fill($("classes"), classes, ({ name, score, label }) => {
    const bar = coloured(element("li", {}, element("span", {}, name), element("span", {}, score.toFixed(2))), label);
    bar.style.setProperty("--share", `${100 * score}%`);
    return bar;
  });
}

function coloured(made, label) {
  made.style.setProperty("--colour", colour(label));
  return made;
}

function captionOf({ track_id: track, name, score }, ofCrop) {
  const best = ofCrop?.classes?.[0] ?? ofCrop?.detections[0];
  return `${track >= 0 ? `#${track} ` : ""}${name} ${score.toFixed(2)}${best ? `: ${captionOf(best)}` : ""}`;
}

function tally(detections) {
  const groups = [...Map.groupBy(detections, ({ label }) => label).values()].sort((a, b) => b.length - a.length);
  return groups.map((group) => [`${group[0].name} × ${group.length}`, group[0].label]);
}

function summaryOf(name, value) {
  const short = (numbers) => numbers.map((x) => Number(x.toPrecision(3)));
  if (typeof value?.[0] === "number") return `${name}, ${value.length} values: ${short(value.slice(0, 6)).join(", ")}${value.length > 6 ? ", …" : ""}`;
  return value?.range && `${name}, ${short(value.range).join(" (blue) to ")} (red)`;
}

function shape(tag, points, stroke, kind = "") {
  const made = document.createElementNS($("outlines").namespaceURI, tag);
  for (const attribute of Object.entries({ points: points.flat().join(" "), stroke, class: kind })) made.setAttribute(...attribute);
  return made;
}

function outlinesOf({ box: [left, top, right, bottom], corners, keypoints = [], label }) {
  const points = keypoints.map(([x, y, visibility = 1]) => visibility >= VISIBLE && [x, y]);
  const bonesOf = (chain) => chain.slice(1).map((end, i) => [points[chain[i]], points[end]]).filter((bone) => bone.every(Boolean));
  const limbs = points.length === 17 ? LIMBS : [];
  return [
    shape("polygon", corners ?? [[left, top], [right, top], [right, bottom], [left, bottom]], colour(label)),
    ...limbs.flatMap((chains, part) => chains.flatMap(bonesOf).map((bone) => shape("polyline", bone, colour(part + 1), "bone"))),
    ...points.filter(Boolean).flatMap((point) => [shape("polyline", [point, point], "#000", "halo"), shape("polyline", [point, point], "#fff", "joint")]),
  ];
}
