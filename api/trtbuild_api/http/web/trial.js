// Trying the chosen engine on the user's image or video.

import { blob, json, session } from "./api.js";
import { showCurl } from "./curl.js";
import { $, fillList, reporting, reveal, setText } from "./dom.js";
import { checkFields, inPageWords } from "./fields.js";
import { showResult, whereItRan } from "./result.js";
import { resetThresholds, thresholdQuery } from "./thresholds.js";
import { closeVideo, dropResults, isVideo, runVideo } from "./video.js";
import { clearImage, decoded, showImage } from "./viewer.js";

const SETTLE_MS = 400;
const [LARGE_SIDE, TILES_ACROSS] = [1280, 10];
let [engine, file, isDecoded, timer, running] = [null, null, false, 0, new AbortController()];

const takesImages = ({ manifest }) => Boolean(manifest.letterbox) && (!manifest.head || manifest.options.nms !== "none");
const findsBoxes = ({ manifest }) => manifest.options.nms !== "none";
const canTry = () => session.mayInfer && takesImages(engine);

// The same engine with the same key has nothing new to show.
export function tryEngine(chosen) {
  const own = `${chosen.id} ${session.key}`;
  if (own === engine?.own) return;
  if (chosen.id !== engine?.id) resetThresholds(chosen.manifest);
  engine = { ...chosen, own };
  $("trial").hidden = !canTry();
  $("tracking").hidden = !findsBoxes(engine);
  setText("no-trial", canTry() ? "" : session.mayInfer ? "This engine takes and returns tensors. This command lists them." : "This key may not run engines.");
  // The user asked to see the engine, so a failure here does not take them away from it.
  setText("predict-error", "");
  run().catch(({ name, message }) => name !== "AbortError" && setText("predict-error", message));
}

async function run() {
  clearTimeout(timer);
  running.abort();
  const own = (running = new AbortController());
  const [query, video] = [thresholdQuery(), Boolean(file && isVideo(file))];
  $("track").disabled = !video;
  if (video && findsBoxes(engine) && $("track").checked) query.set("track", true);
  const path = `v1/engines/${engine.id}/${video ? "video" : "predict"}${query.size ? "?" : ""}${query}`;
  if (takesImages(engine)) showCurl(path, file?.name ?? "photo.jpg", video);
  else showCurl(`v2/models/${engine.id}`);

  fillList("result-notes", []);
  $("tile-offer").hidden = true;
  if (!canTry()) closeVideo();
  if (!file || !canTry()) return;
  setText("predict-status", "Running");
  $("viewer").ariaBusy = !video; // the last result stays, dimmed, until the next
  try {
    checkFields($("thresholds"));
    await (video ? runVideo : runImage)(path, { method: "POST", body: file, signal: own.signal }, offerTiles);
  } catch (error) {
    if (own.signal.aborted) return;
    own.abort();
    setText("predict-status", "");
    dropResults();
    if (video && $("scene").hidden) closeVideo();
    error.message = error.message.replace(/^The (request body|video)\b/, () => file.name);
    throw inPageWords(error, $("thresholds"));
  } finally {
    if (own === running) $("viewer").ariaBusy = false;
  }
}

// The server's own decoding is shown, because a browser lacks some formats and ignores some rotations.
async function runImage(path, upload, onResult) {
  const show = async () => {
    const image = await decoded(await blob("v1/images/decode", upload));
    upload.signal.throwIfAborted();
    showImage(image);
    isDecoded = true;
  };
  if (!isDecoded) await show();
  const { results: [result], device } = await json(path, upload);
  showResult(result);
  onResult(result);
  fillList("result-notes", result.notes ?? []);
  const outcome = findsBoxes(engine) ? `${result.detections.length} found` : result.probabilities ? "Classified" : "Ran";
  setText("predict-status", `${outcome} ${whereItRan(device)}`);
}

// A tile is the engine's own size, unless that would make very many.
function offerTiles({ width, height }) {
  const [side, input] = [Math.max(width, height), Math.max(...engine.manifest.letterbox.size)];
  $("tile-offer").hidden = !findsBoxes(engine) || $("try-tile").value.trim() !== "" || side <= Math.max(2 * input, LARGE_SIDE);
  $("use-tiles").value = Math.max(input, 32 * Math.ceil(side / TILES_ACROSS / 32));
  setText("tile-reason", `The engine shrinks these ${width}×${height} pixels to ${input} across, and misses small objects.`);
}

const rerun = reporting("predict-error", run);

// The input is emptied, so that choosing the same file again, after an edit, runs it again.
$("photo").onchange = (event) => {
  if (!$("photo").files.length) return;
  [file, isDecoded] = [$("photo").files[0], false];
  $("photo").value = "";
  setText("photo-name", file.name);
  closeVideo();
  clearImage();
  showResult();
  reveal($("viewer"), $("stage"));
  return rerun(event);
};

// A held key, or a run of presses, makes one request.
$("thresholds").onchange = () => {
  clearTimeout(timer);
  timer = setTimeout(rerun, SETTLE_MS);
};
$("thresholds").onsubmit = rerun;
$("choose-photo").onclick = () => $("photo").click();
$("use-tiles").onclick = () => {
  $("try-tile").value = $("use-tiles").value;
  reveal($("viewer"), $("stage"));
  return rerun();
};
$("reset").onclick = () => {
  resetThresholds(engine.manifest);
  return rerun();
};
