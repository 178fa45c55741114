// What a result says of each pixel, on a canvas: instance masks, or a map of classes or values.

import { $ } from "./dom.js";

const LARGEST_SIDE = 4096;
const canvas = $("pixels");
const pen = canvas.getContext("2d", { willReadFrequently: true }); // a map is coloured in place
let [asked, painted] = [0, 0]; // a map is decoded in the background, and must not cover a later result

export const colour = (label) => `hsl(${label * 222.5} 90% 70%)`;

// Returns the canvas's scale.
function blank(width, height, turn) {
  const scale = Math.min(LARGEST_SIDE / Math.max(width, height), 1);
  Object.assign(canvas, { width: Math.ceil(width * scale), height: Math.ceil(height * scale) });
  painted = turn;
  return scale;
}

export function paintMasks(detections, width, height) {
  const masked = detections.filter(({ mask }) => mask);
  const scale = masked.length ? blank(width, height, ++asked) : blank(1, 1, ++asked);
  for (const { mask, label } of masked.toReversed()) fillMask(mask, scale, colour(label));
}

// A browser keeps a 16-bit level's high byte, which is enough to colour it.
export async function paintMap({ png, range }, width, height, background) {
  const turn = ++asked;
  const image = Object.assign(new Image(), { src: `data:image/png;base64,${png}` });
  await image.decode();
  if (turn < painted) return;
  blank(width, height, turn);
  pen.imageSmoothingEnabled = false;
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
  const { fillStyle } = Object.assign(pen, { fillStyle: style });
  return [...[1, 3, 5].map((at) => parseInt(fillStyle.slice(at, at + 2), 16)), alpha];
}

// Runs go down the image's columns, alternately outside and inside the mask.
function fillMask({ size: [height], counts }, scale, style) {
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
