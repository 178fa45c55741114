// Captions keep their size at any zoom, so a crowd has room for only some. The best scores get it.

import { $, clamp, element, setText } from "./dom.js";
import { view } from "./viewer.js";

const [HEIGHT, PADDING, LONGEST] = [17, 8, 220]; // as in style.css
const MOST_COVER = 0.15;
const ruler = Object.assign(new OffscreenCanvas(1, 1).getContext("2d"), { font: "12px system-ui, sans-serif" });
let [captions, pointer] = [[], null];

// Each has a `text`, a `colour`, a `score`, and its `box` and the `anchor` that it stands on, as shares of the image.
export function showCaptions(given) {
  captions = given.map((caption) => ({ ...caption, width: Math.min(ruler.measureText(caption.text).width + PADDING, LONGEST) }));
  captions.sort((a, b) => b.score - a.score);
  layOut();
}

const overlap = (a, b) => a[0] < b[2] && b[0] < a[2] && a[1] < b[3] && b[1] < a[3];
const area = ([left, top, right, bottom]) => (right - left) * (bottom - top);
const onScreen = (shares) => shares.map((share, i) => (i % 2 ? view.top + share * view.height : view.left + share * view.width));

function layOut() {
  const { clientWidth: width, clientHeight: height } = $("viewer");
  const seen = captions.map((caption) => ({ ...caption, box: onScreen(caption.box) })).filter(({ box }) => overlap(box, [0, 0, width, height]));
  let room = MOST_COVER * Math.min(view.width, width) * Math.min(view.height, height);
  const isCrowd = seen.reduce((sum, caption) => sum + caption.width * HEIGHT, 0) > 2 * room;
  const [pointed] = seen.filter(({ box }) => pointer && overlap(box, [...pointer, ...pointer])).sort((a, b) => area(a.box) - area(b.box));
  const spotsFor = (caption) => {
    const [[x, y], length] = [onScreen(caption.anchor), Math.min(caption.width, width)];
    const left = clamp(x, 0, width - length);
    return [y - HEIGHT, y].map((top) => clamp(top, 0, height - HEIGHT)).map((top) => [left, top, left + length, top + HEIGHT]);
  };
  const placed = new Map();
  for (const caption of seen) {
    if (room <= 0) break;
    if (isCrowd && caption.width > 2 * (caption.box[2] - caption.box[0])) continue; // it could be any neighbour's
    const spot = spotsFor(caption).find((each) => ![...placed.values()].some((taken) => overlap(each, taken)));
    if (!spot) continue;
    placed.set(caption, spot);
    room -= area(spot);
  }
  if (pointed && !placed.has(pointed)) placed.set(pointed, spotsFor(pointed)[0]);
  $("captions").replaceChildren(...[...placed].map(([caption, [left, top]]) => {
    const made = element("span", { className: caption === pointed ? "pointed" : "" }, caption.text);
    Object.assign(made.style, { left: `${left}px`, top: `${top}px`, background: caption.colour });
    return made;
  }));
  $("viewer").classList.toggle("crowded", isCrowd);
  const hidden = seen.length - placed.size;
  setText("viewer-hint", hidden ? `No room for ${hidden} of the captions. Zoom in, or point at a box.` : "");
}

view.onMoved = layOut;
view.onPointed = (point) => {
  pointer = point;
  layOut();
};
