// A short video: the server runs its frames, then the browser plays its own copy under their results.

import { pieces, request } from "./api.js";
import { $, counted, fillList } from "./dom.js";
import { showResult, showStage, whereItRan } from "./result.js";

const MOST_FRAMES = 3000; // every result stays in the tab's memory
const player = $("video");
let callback;

export const isVideo = ({ type, name }) => type.startsWith("video/") || /\.(mkv|mov|avi|m4v|ts)$/i.test(name);

export function stopVideo() {
  player.cancelVideoFrameCallback(callback);
  player.pause();
}

export async function playVideo(path, upload) {
  await load(upload.body);
  const response = await request(path, upload);
  const { results, ending } = await readResults(response);
  if (!results.length) throw new Error(ending.error ?? "The video has no frames.");
  $("predict-status").textContent = `Ran ${counted(results.length, "frame")} ${whereItRan(response.headers.get("X-Device"))}`;
  const notes = [...new Set(results.flatMap(({ notes }) => notes ?? []))];
  fillList("result-notes", ending.error ? [...notes, `${ending.error} Later frames are shown without results.`] : notes);

  const draw = (time) => showResult(resultAt(results, time, ending.done) ?? { width: results[0].width, height: results[0].height, detections: [] });
  const onFrame = (_, { mediaTime }) => {
    draw(mediaTime);
    callback = player.requestVideoFrameCallback(onFrame);
  };
  showStage("video", results[0]);
  draw(0);
  callback = player.requestVideoFrameCallback(onFrame);
  if (!matchMedia("(prefers-reduced-motion)").matches) player.play().catch(() => {}); // if refused, it has controls
}

function load(file) {
  const unplayable = new Error(`This browser cannot play ${file.name}. Convert it to MP4 with H.264, or to WebM.`);
  URL.revokeObjectURL(player.src);
  player.src = URL.createObjectURL(file);
  return new Promise((resolve, reject) => {
    player.onloadedmetadata = () => (player.videoWidth ? resolve() : reject(unplayable));
    player.onerror = () => reject(unplayable);
  });
}

async function readResults(response) {
  const results = [];
  for await (const line of pieces(response, "\n")) {
    const message = JSON.parse(line);
    if (message.done || message.error) return { results, ending: message };
    if (results.length === MOST_FRAMES) return { results, ending: { error: `The page runs the first ${MOST_FRAMES} frames.` } };
    results.push(message);
    $("predict-status").textContent = `Running: ${Math.floor(message.time)} of ${Math.ceil(player.duration)} seconds`;
  }
  return { results, ending: { error: "The server's answer was cut off." } };
}

// The browser and the server round a frame's time differently.
function resultAt(results, time, isWhole) {
  const rounding = 0.002;
  if (!isWhole && time > results.at(-1).time + rounding) return null;
  return results.findLast((result) => result.time <= time + rounding);
}
