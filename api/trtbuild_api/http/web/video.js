// A short video, as the frames that the server decoded. The browser's own player would have another clock and other
// codecs. Here a frame and its result have the same number, and appear together.

import { pieces, request } from "./api.js";
import { $, counted, fillList, setText } from "./dom.js";
import { showResult, whereItRan } from "./result.js";
import { decoded, showImage } from "./viewer.js";

const MOST_FRAMES = 3000; // every frame and result stays in the tab
const [WAIT_MS, LOOP_PAUSE_MS] = [40, 300];
const position = $("position");
let [clip, run] = [null, { results: [] }];
let [turn, timer, isPlaying] = [0, 0, false];

export const isVideo = ({ type, name }) => type.startsWith("video/") || /\.(mp4|m4v|mov|mkv|webm|avi|m2ts|mts|ts)$/i.test(name);

export function closeVideo() {
  clip?.decoding.abort();
  [clip, turn] = [null, turn + 1];
  setPlaying(false);
  $("player").hidden = true;
}

export function dropResults() {
  run = { results: [], hasEnded: true };
  showResult();
}

// Another run of the same file keeps the frames, and the place in them. `onResult` gets the first result.
export async function runVideo(path, upload, onResult) {
  if (clip?.file !== upload.body || clip.hasFailed) open(upload.body);
  const [{ loaded }, own] = [clip, (run = { results: [], hasEnded: false })];
  const running = async () => {
    show();
    const response = await request(path, upload);
    const fault = await readFrames(response, (result) => {
      if (own.results.push(result) === 1) onResult(result);
      if (own.results.length - 1 === position.valueAsNumber) show();
      setText("predict-status", `Running: ${counted(Math.floor(result.time), "second")} of it so far`);
    });
    setText("predict-status", `Ran ${counted(own.results.length, "frame")} ${whereItRan(response.headers.get("X-Device"))}`);
    return fault;
  };
  const faults = await Promise.all([running().finally(() => (own.hasEnded = true)), loaded]);
  upload.signal.throwIfAborted();
  fillList("result-notes", [...new Set([...faults, ...own.results.flatMap(({ notes }) => notes)])].filter(Boolean));
}

function open(file) {
  closeVideo();
  const own = (clip = { file, frames: [], decoding: new AbortController(), hasEnded: false, hasFailed: false });
  Object.assign(position, { value: 0, max: 0 });
  setText("clock", "");
  $("player").hidden = false;
  setPlaying(!matchMedia("(prefers-reduced-motion)").matches);
  const keep = ({ time, jpeg }) => {
    const bytes = Uint8Array.from(atob(jpeg), (character) => character.charCodeAt(0));
    position.max = own.frames.push({ time, jpeg: new Blob([bytes], { type: "image/jpeg" }) }) - 1;
    if (own.frames.length === 1) show();
  };
  own.loaded = request("v1/videos/decode", { method: "POST", body: file, signal: own.decoding.signal }).then((response) => readFrames(response, keep));
  own.loaded.catch(() => (own.hasFailed = true)).then(() => (own.hasEnded = true));
}

// Resolves to why the frames ended early, if they did.
async function readFrames(response, take) {
  for await (const line of pieces(response, "\n")) {
    const message = JSON.parse(line);
    if (message.done || message.error) return message.error;
    if (message.frame === MOST_FRAMES) return `The page runs the first ${MOST_FRAMES} frames.`;
    take(message);
  }
  throw new Error("The server's answer was cut off. Try again.");
}

async function show() {
  const [own, number] = [++turn, position.valueAsNumber];
  const frame = clip?.frames[number];
  const image = frame && (await decoded(frame.jpeg));
  if (!image || own !== turn) return;
  showImage(image);
  showResult(run.results[number]);
  position.ariaValueText = `Frame ${number}, at ${frame.time.toFixed(2)} seconds`;
  setText("clock", `${frame.time.toFixed(2)} s`);
}

function setPlaying(wanted) {
  clearTimeout(timer);
  isPlaying = wanted;
  $("play").textContent = wanted ? "Pause" : "Play";
  if (wanted) advance(performance.now());
}

// It waits for a frame or a result that has not come yet, and skips frames that a slow browser is too late for.
// `shownAt` is when the present frame was due.
function advance(shownAt) {
  const [{ frames, hasEnded }, number, now] = [clip, position.valueAsNumber, performance.now()];
  const isReady = (index) => frames[index] && (run.results[index] || run.hasEnded);
  const dueOf = (index) => shownAt + (index ? 1000 * (frames[index].time - frames[number].time) : LOOP_PAUSE_MS);
  let next = hasEnded && number + 1 === frames.length ? 0 : number + 1;
  if (!isReady(next)) {
    timer = setTimeout(() => advance(performance.now()), WAIT_MS);
    return;
  }
  while (next && isReady(next + 1) && dueOf(next + 1) < now) next++;
  const due = dueOf(next);
  const own = (timer = setTimeout(async () => {
    position.value = next;
    await show();
    if (isPlaying && timer === own) advance(due);
  }, due - now));
}

$("play").onclick = () => setPlaying(!isPlaying);
position.oninput = () => {
  setPlaying(false);
  show();
};
