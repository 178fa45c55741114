// The frame that holds an image, with zoom and pan by mouse, touch and keyboard. Its size never depends on the image.

import { $, clamp } from "./dom.js";

const [STEP, KEY_PAN, MOST_SCREEN_PIXELS] = [2, 60, 8];
const ARROWS = { ArrowLeft: [1, 0], ArrowRight: [-1, 0], ArrowUp: [0, 1], ArrowDown: [0, -1] };
const viewer = $("viewer");
const pointers = new Map();
let zoom = 1;

// Where the image lies in the frame, in CSS pixels.
export const view = { left: 0, top: 0, width: 0, height: 0, onMoved() {}, onPointed() {} };

// Resolves to an element for `showImage`, so that an image and its result can appear in one step.
export async function decoded(jpeg) {
  const image = Object.assign(new Image(), { id: "image", alt: "As the server decoded it", src: URL.createObjectURL(jpeg) });
  await image.decode().finally(() => URL.revokeObjectURL(image.src));
  return image;
}

export function showImage(image) {
  $("image").replaceWith(image);
  $("scene").hidden = false;
  $("invitation").hidden = true;
  place();
}

export function clearImage() {
  $("scene").hidden = true;
  $("invitation").hidden = false;
  zoom = 1;
  place();
}

// Zooms by `factor` about a point of the frame, and then pans.
function place(factor = 1, [x, y] = [viewer.clientWidth / 2, viewer.clientHeight / 2], [right, down] = [0, 0]) {
  const { naturalWidth: width, naturalHeight: height } = $("image");
  const fitted = Math.min(viewer.clientWidth / width, viewer.clientHeight / height);
  const isShown = !$("scene").hidden && fitted > 0;
  const [before, most] = [zoom, isShown ? Math.max(MOST_SCREEN_PIXELS / fitted, 4) : 1];
  zoom = clamp(zoom * factor, 1, most);
  viewer.classList.toggle("zoomed", zoom > 1);
  $("zoom-in").ariaDisabled = zoom === most;
  $("zoom-out").ariaDisabled = $("zoom-fit").ariaDisabled = zoom === 1;
  if (!isShown) return;
  const kept = (start, length, room) => (length <= room ? (room - length) / 2 : clamp(start, room - length, 0));
  [view.width, view.height] = [width * fitted * zoom, height * fitted * zoom];
  view.left = kept(x - ((x - view.left) * zoom) / before + right, view.width, viewer.clientWidth);
  view.top = kept(y - ((y - view.top) * zoom) / before + down, view.height, viewer.clientHeight);
  for (const side of ["left", "top", "width", "height"]) $("scene").style[side] = `${view[side]}px`;
  view.onMoved();
}

function pointOf({ clientX, clientY }) {
  const { left, top } = viewer.getBoundingClientRect();
  return [clientX - left, clientY - top];
}

// The middle of one or two pointers, and the distance between them.
function grip() {
  const [a, b = a] = pointers.values();
  return [(a[0] + b[0]) / 2, (a[1] + b[1]) / 2, Math.hypot(a[0] - b[0], a[1] - b[1]) || 1];
}

viewer.onpointerdown = (event) => {
  if (event.button || $("scene").hidden) return;
  viewer.setPointerCapture(event.pointerId);
  pointers.set(event.pointerId, pointOf(event));
  view.onPointed(pointOf(event));
};
viewer.onpointermove = (event) => {
  if (!pointers.has(event.pointerId)) return view.onPointed(pointOf(event));
  const [x, y, spread] = grip();
  pointers.set(event.pointerId, pointOf(event));
  const [toX, toY, toSpread] = grip();
  place(toSpread / spread, [x, y], [toX - x, toY - y]);
};
viewer.onpointerup = viewer.onpointercancel = ({ pointerId }) => pointers.delete(pointerId);
viewer.onpointerleave = ({ pointerType }) => pointerType === "mouse" && view.onPointed(null);
viewer.ondblclick = (event) => place(STEP, pointOf(event));
viewer.onclick = () => $("scene").hidden && $("photo").click();

// Until the image is zoomed, the wheel alone scrolls the page. A trackpad's pinch is a wheel with Ctrl.
viewer.addEventListener("wheel", (event) => {
  if ($("scene").hidden || !(event.ctrlKey || event.metaKey || zoom > 1)) return;
  event.preventDefault();
  place(STEP ** (clamp(-event.deltaY, -25, 25) / 50), pointOf(event));
}, { passive: false });

viewer.onkeydown = (event) => {
  const factor = { "+": STEP, "=": STEP, "-": 1 / STEP, 0: 0 }[event.key];
  const pan = zoom > 1 ? ARROWS[event.key]?.map((sign) => sign * KEY_PAN) : undefined;
  if (event.ctrlKey || event.metaKey || event.altKey || (factor === undefined && !pan)) return;
  event.preventDefault();
  place(factor, undefined, pan);
};

$("zoom-in").onclick = () => place(STEP);
$("zoom-out").onclick = () => place(1 / STEP);
$("zoom-fit").onclick = () => place(0);
new ResizeObserver(() => place()).observe(viewer);
