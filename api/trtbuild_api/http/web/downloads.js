// The chosen engine as files: its plan, its bundle, and what Ultralytics and DeepStream load.

import { download, json } from "./api.js";
import { ended } from "./builds.js";
import { $, fillList, reporting, reveal } from "./dom.js";
import { targetOf } from "./engines.js";
import { state } from "./state.js";

const EXPORTS = {
  ultralytics: { suffix: "-ultralytics.engine", tasks: ["detect", "segment", "pose", "obb", "classify"] },
  deepstream: { suffix: "-deepstream.zip", tasks: ["detect"] },
};
const HOW_TO_REBUILD = "Download the bundle, and build it with “TensorRT flavour” set to tensorrt, on a server with the GPU that will run it.";
let notesAreOf;

export function showDownloads({ id, manifest }) {
  for (const [format, { tasks }] of Object.entries(EXPORTS)) $(`download-${format}`).hidden = !tasks.includes(manifest.task);
  $("download-notes").hidden = id !== notesAreOf;
}

function save(engine, route, suffix) {
  const reference = engine.names[0] ?? engine.id;
  const sharesItsName = state.engines.filter(({ names }) => names.includes(reference)).length > 1;
  return download(`v1/engines/${engine.id}/${route}`, `${reference}${sharesItsName ? `.${targetOf(engine)}` : ""}${suffix}`);
}

function note(engine, texts) {
  notesAreOf = engine.id;
  fillList("download-notes", texts);
  showDownloads(state.chosen);
  reveal($("download-notes"));
}

// The server answers 409 if the export needs a plan with other outputs, which it must build first.
async function saveExport(engine, format) {
  const get = () => save(engine, `exports/${format}`, EXPORTS[format].suffix);
  const headers = await get().catch(async (error) => {
    if (error.message.includes("only in TensorRT-RTX")) error.message += ` ${HOW_TO_REBUILD}`;
    if (error.status !== 409) throw error;
    const started = await json(`v1/engines/${engine.id}/exports/${format}`, { method: "POST" });
    note(engine, ["This needs a plan with other outputs, which is now being built. The download starts when it is ready."]);
    const build = await ended(started);
    fillList("download-notes", []);
    if (build.status !== "succeeded") throw new Error(build.error ?? "The export's build was cancelled.");
    return get();
  });
  note(engine, JSON.parse(headers.get("Trtbuild-Notes") ?? "[]"));
}

$("download-plan").onclick = reporting("engine-error", () => save(state.chosen, "plan", ".engine"));
$("download-bundle").onclick = reporting("engine-error", () => save(state.chosen, "bundle", ".zip"));
for (const format in EXPORTS) $(`download-${format}`).onclick = reporting("engine-error", () => saveExport(state.chosen, format));
