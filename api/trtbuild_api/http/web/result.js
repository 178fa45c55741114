// One image's result: boxes and captions as elements, and every other shape on a canvas.

import { $, element } from "./dom.js";

const CANVAS_SIDE = 1200;
const READ = { willReadFrequently: true }; // a map is coloured in place
const VISIBLE = 0.5;
// COCO's skeleton as chains of keypoints: the face, the left side, the right side, and across the trunk.
const LIMBS = [[[5, 3, 1, 0, 2, 4, 6], [1, 2]], [[9, 7, 5, 11, 13, 15]], [[10, 8, 6, 12, 14, 16]], [[5, 6], [11, 12]]];

let [asked, painted] = [0, 0]; // a map is decoded in the background, and must not cover a later result

const colour = (label) => `hsl(${label * 222.5} 90% 70%)`;
const percent = (part, whole) => `${(100 * part) / whole}%`;

function coloured(made, label) {
  made.style.setProperty("--colour", colour(label));
  return made;
}

export const whereItRan = (device) => (device === "cpu" ? "on the CPU, and not by the engine itself" : `on ${device}`);

function clearShapes() {
  for (const id of ["boxes", "detections", "classes"]) $(id).replaceChildren();
}

export function clearResult() {
  $("figure").hidden = true;
  clearShapes();
}

// `medium` is "image" or "video".
export function showStage(medium, { width, height }) {
  for (const id of ["image", "video"]) $(id).hidden = id !== medium;
  $("figure").style.setProperty("--aspect", width / height);
  $("figure").hidden = false;
}

// Any task's own fields are known by their form: a map is a PNG, and a vector is a list of numbers.
export function showResult({ width, height, detections, classes = [], probabilities, ...others }) {
  clearShapes();
  const map = Object.values(others).find((value) => value?.png);
  if (map) paintMap(map, width, height, classes.find(({ name }) => /^_*background_*$/i.test(name))?.label);
  else paint(detections, width, height);
  for (const [name, value] of Object.entries(others)) {
    const short = (numbers) => numbers.map((x) => Number(x.toPrecision(3)));
    const isVector = typeof value?.[0] === "number";
    const text = isVector ? `${value.length} values: ${short(value.slice(0, 6)).join(", ")}${value.length > 6 ? ", …" : ""}` : value?.range && `${short(value.range).join(" (blue) to ")} (red)`;
    if (text) $("detections").append(coloured(element("li", {}, `${name}, ${text}`), 0));
  }
  for (const detection of detections) {
    const track = detection.track_id >= 0 ? `#${detection.track_id} ` : "";
    const caption = `${track}${detection.name} ${detection.score.toFixed(2)}`;
    $("boxes").prepend(frame(detection, caption, width, height));
    $("detections").append(coloured(element("li", {}, caption), detection.label));
  }
  for (const { name, score, label } of classes) {
    const bar = coloured(element("li", {}, element("span", {}, name), element("span", {}, score.toFixed(2))), label);
    bar.style.setProperty("--share", percent(score, 1));
    $("classes").append(bar);
  }
}

// A rotated box is on the canvas, so its frame shrinks to its highest corner and only holds the caption.
function frame({ box, corners, label }, caption, width, height) {
  const [x, y] = corners?.reduce((a, b) => (a[1] <= b[1] ? a : b)) ?? [];
  const corner = [Math.min(Math.max(x, 0), width), Math.min(Math.max(y, 0), height)];
  const [x1, y1, x2, y2] = corners ? [...corner, ...corner] : box;
  const made = coloured(element("div", {}, element("span", {}, caption)), label);
  Object.assign(made.style, { left: percent(x1, width), top: percent(y1, height), width: percent(x2 - x1, width), height: percent(y2 - y1, height) });
  // A caption sits above its box, unless the image's edge would cut it off.
  made.classList.toggle("at-top", y1 < 0.06 * height);
  made.classList.toggle("at-right", x1 > 0.7 * width);
  return made;
}

function blankCanvas(width, height, turn) {
  const scale = CANVAS_SIDE / Math.max(width, height);
  painted = turn;
  return [Object.assign($("shapes"), { width: Math.ceil(width * scale), height: Math.ceil(height * scale) }), scale];
}

// A browser keeps a 16-bit level's high byte, which is enough to colour it.
async function paintMap({ png, range }, width, height, background) {
  const turn = ++asked;
  const image = Object.assign(new Image(), { src: `data:image/png;base64,${png}` });
  await image.decode();
  if (turn < painted) return;
  const [canvas] = blankCanvas(width, height, turn);
  const pen = Object.assign(canvas.getContext("2d", READ), { imageSmoothingEnabled: false });
  pen.drawImage(image, 0, 0, canvas.width, canvas.height);
  const pixels = pen.getImageData(0, 0, canvas.width, canvas.height);
  const [bytes, colours] = [pixels.data, []];
  for (let i = 0; i < bytes.length; i += 4) {
    const level = bytes[i] === bytes[i + 2] && bytes[i] === bytes[i + 1] ? bytes[i] : bytes[i] + 256 * bytes[i + 1];
    bytes.set((colours[level] ??= range ? rgba(`hsl(${240 - (240 * level) / 255} 90% 55%)`, 204) : rgba(colour(level), level === background ? 0 : 128)), i);
  }
  pen.putImageData(pixels, 0, 0);
}

// A canvas gives any colour back as #rrggbb.
function rgba(style, alpha) {
  const { fillStyle } = Object.assign($("shapes").getContext("2d"), { fillStyle: style });
  return [...[1, 3, 5].map((at) => parseInt(fillStyle.slice(at, at + 2), 16)), alpha];
}

function paint(detections, width, height) {
  const [canvas, scale] = blankCanvas(width, height, ++asked);
  const pen = canvas.getContext("2d", READ);
  const scaled = ([x, y]) => [x * scale, y * scale];
  Object.assign(pen, { lineWidth: canvas.width / 170, lineJoin: "round", lineCap: "round" });
  for (const { mask, keypoints, corners, label } of detections.toReversed()) {
    if (mask) fillMask(pen, mask, scale, colour(label));
    if (corners) stroke(pen, [...corners, corners[0]].map(scaled), colour(label));
    if (keypoints) drawPose(pen, keypoints.map((point) => ((point[2] ?? 1) >= VISIBLE ? scaled(point) : null)));
  }
}

function stroke(pen, points, style) {
  pen.strokeStyle = style;
  pen.beginPath();
  for (const point of points) pen.lineTo(...point);
  pen.stroke();
}

function drawPose(pen, points) {
  for (const [part, chains] of points.length === 17 ? LIMBS.entries() : []) {
    for (const chain of chains) {
      const bones = chain.slice(1).map((end, i) => [points[chain[i]], points[end]]);
      for (const bone of bones.filter(([start, end]) => start && end)) stroke(pen, bone, colour(part + 1));
    }
  }
  for (const point of points.filter(Boolean)) {
    for (const [style, radius] of [["#000", 1.5], ["#fff", 1.1]]) {
      pen.fillStyle = style;
      pen.beginPath();
      pen.arc(...point, radius * pen.lineWidth, 0, 2 * Math.PI);
      pen.fill();
    }
  }
}

// Runs go down the image's columns, alternately outside and inside the mask.
function fillMask(pen, { size: [height], counts }, scale, style) {
  Object.assign(pen, { fillStyle: style, globalAlpha: 0.5 });
  let start = 0;
  for (const [index, length] of runLengths(counts).entries()) {
    const end = start + length;
    for (let x = Math.floor(start / height); index % 2 && x * height < end; x++) {
      const [left, right] = [x, x + 1].map((edge) => Math.round(edge * scale));
      const [top, bottom] = [Math.max(start - x * height, 0), Math.min(end - x * height, height)];
      if (right > left) pen.fillRect(left, top * scale, right - left, (bottom - top) * scale);
    }
    start = end;
  }
  pen.globalAlpha = 1;
}

// COCO stores signed groups of five bits, low first. From the fourth on, a length is less the one two before.
function runLengths(counts) {
  const lengths = [];
  let [value, weight] = [0, 1];
  for (const character of counts) {
    const group = character.charCodeAt(0) - 48;
    value += (group & 31) * weight;
    weight *= 32;
    if (group & 32) continue;
    lengths.push(value - (group & 16 ? weight : 0) + (lengths.length > 2 ? lengths.at(-2) : 0));
    [value, weight] = [0, 1];
  }
  return lengths;
}
