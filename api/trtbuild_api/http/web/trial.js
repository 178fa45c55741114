// Trying the chosen engine on the user's image or video.

import { blob, json } from "./api.js";
import { showCurl } from "./curl.js";
import { $, fillList, reporting } from "./dom.js";
import { referenceOf } from "./engines.js";
import { clearResult, showResult, showStage, whereItRan } from "./result.js";
import { resetThresholds, thresholdQuery } from "./thresholds.js";
import { isVideo, playVideo, stopVideo } from "./video.js";

let [engine, decodedFile, running] = [null, null, new AbortController()];

const takesImages = ({ manifest }) => Boolean(manifest.letterbox) && (!manifest.head || manifest.options.nms !== "none");
const findsBoxes = ({ manifest }) => manifest.options.nms !== "none";

export function tryEngine(chosen) {
  if (chosen.id !== engine?.id) resetThresholds(chosen.manifest);
  engine = chosen;
  $("trial").hidden = !takesImages(engine);
  $("tensors-only").hidden = takesImages(engine);
  reporting("predict-error", run)();
}

async function run() {
  running.abort();
  const { signal } = (running = new AbortController());
  const [file] = $("photo").files;
  const [query, video] = [thresholdQuery(), Boolean(file && isVideo(file))];
  $("tracking").hidden = !video || !findsBoxes(engine);
  if (!$("tracking").hidden && $("track").checked) query.set("track", true);
  const route = `${video ? "video" : "predict"}?${query}`;
  if (!takesImages(engine)) showCurl(`v2/models/${referenceOf(engine)}`);
  else showCurl(`v1/engines/${referenceOf(engine)}/${route}`, video ? "-N --data-binary @clip.mp4" : "-F image=@photo.jpg");

  stopVideo();
  fillList("result-notes", []);
  if (file !== decodedFile) clearResult(); // a moved threshold keeps the image in place
  $("predict-status").textContent = "";
  if (!file || !takesImages(engine)) return;
  $("predict-status").textContent = "Running";
  try {
    await (video ? playVideo : showImage)(`v1/engines/${engine.id}/${route}`, { method: "POST", body: file, signal });
  } catch (error) {
    if (signal.aborted) return;
    $("predict-status").textContent = "";
    clearResult();
    throw error;
  }
}

// The server's own decoding is shown, because a browser lacks some formats and ignores some rotations.
async function showImage(path, upload) {
  const { results: [result], device } = await json(path, upload);
  if (upload.body !== decodedFile) {
    const decoded = await blob("v1/images/decode", upload);
    URL.revokeObjectURL($("image").src);
    $("image").src = URL.createObjectURL(decoded);
    decodedFile = upload.body;
  }
  showStage("image", result);
  showResult(result);
  fillList("result-notes", result.notes ?? []);
  const outcome = findsBoxes(engine) ? `${result.detections.length} found` : result.probabilities ? "Classified" : "Ran";
  $("predict-status").textContent = `${outcome} ${whereItRan(device)}`;
}

$("photo").onchange = $("thresholds").onchange = $("thresholds").onsubmit = reporting("predict-error", run);
$("reset").onclick = reporting("predict-error", () => {
  resetThresholds(engine.manifest);
  return run();
});
