// Text from the server or the user only ever becomes text nodes and property values.

import { download, events, json, request, session } from "./api.js";
import { $, clearResult, element, showResult } from "./result.js";

const state = { engines: [], engine: null, building: false, buildId: null, prediction: 0 };

// Wraps a handler so that its failure shows in the element `errorId`.
const reporting = (errorId, action) => async (event) => {
  event?.preventDefault();
  $(errorId).textContent = "";
  try {
    await action();
  } catch (error) {
    $(errorId).textContent = error.message;
  }
};

async function addOptionFields() {
  const { paths } = await json("openapi.json");
  const { properties } = paths["/v1/builds"].post.requestBody.content["multipart/form-data"].schema;
  for (const [name, schema] of Object.entries(properties)) {
    if ($("build-form").elements.namedItem(name)) continue;
    const choices = schema.type === "boolean" ? [true, false] : schema.enum;
    const option = (choice) => element("option", { value: choice === schema.default ? "" : choice, selected: choice === schema.default }, choice);
    const field = choices
      ? element("select", { name }, ...choices.map(option))
      : element("input", { name, placeholder: schema.default ?? "" });
    $("more-options").append(element("label", { title: schema.description }, name, field));
  }
}

function setBuilding(building) {
  state.building = building;
  $("build").setAttribute("aria-disabled", building); // `disabled` would drop the keyboard's focus
  $("progress").hidden = !building;
  $("progress").removeAttribute("value");
  if (document.activeElement === $("cancel")) $("build").focus();
  $("cancel").hidden = true;
}

// A build outlives its stream, which a restart or a proxy can cut.
async function* eventsToTheEnd(buildId) {
  for (;;) {
    try {
      for await (const event of events(`v1/builds/${buildId}/events`)) {
        yield event;
        if (event.kind === "status" && !["queued", "running"].includes(event.data.status)) return;
      }
    } catch (error) {
      if (error.status < 500) throw error;
    }
    yield { kind: "progress", data: { message: "Reconnecting" } };
    await new Promise((resolve) => setTimeout(resolve, 1000));
  }
}

async function build() {
  if (state.building) return;
  setBuilding(true);
  $("build-status").textContent = "Uploading and checking";
  let latest;
  try {
    latest = await json("v1/builds", { method: "POST", body: new FormData($("build-form")) });
    state.buildId = latest.id;
    $("cancel").hidden = false;
    for await (const { kind, data } of eventsToTheEnd(latest.id)) {
      if (kind === "status") latest = data;
      if (kind === "progress") $("build-status").textContent = data.target ? `${data.target}: ${data.message}` : data.message;
      if (data.status === "queued") $("build-status").textContent = "Queued";
      if (data.fraction == null) $("progress").removeAttribute("value");
      else $("progress").value = data.fraction;
    }
  } finally {
    setBuilding(false);
    $("build-status").textContent = latest ? `Build ${latest.status}${latest.cached ? ": this engine was already stored" : ""}` : "";
  }
  if (latest.error) throw new Error(latest.error);
  if (latest.status === "succeeded") await listEngines(latest.engine_ids[0]);
}

async function listEngines(chosenId) {
  state.engines = (await json("v1/engines")).items;
  if (chosenId && !state.engines.some(({ id }) => id === chosenId)) state.engines.unshift(await json(`v1/engines/${chosenId}`));
  const label = (engine) => `${engine.names.join(", ") || "Unnamed"}, ${targetOf(engine)} (${engine.id})`;
  $("engines").replaceChildren(...state.engines.map((engine) => element("option", { value: engine.id, selected: engine.id === chosenId }, label(engine))));
  await showEngine();
}

function quantizationNotes(report) {
  if (!report) return [];
  const agreement = report.agreement == null ? "" : ` Simulated agreement with FP32 is ${report.agreement.toFixed(3)} (${report.metric}).`;
  const kept = report.sensitive_layers.length ? [`Left in FP16 for accuracy: ${report.sensitive_layers.join(", ")}.`] : [];
  return [`${(100 * report.share).toFixed(1)}% of the multiply-adds are 8-bit.${agreement}`, ...kept];
}

async function showEngine() {
  state.engine = state.engines[$("engines").selectedIndex];
  $("no-engine").hidden = Boolean(state.engine);
  $("engine-view").hidden = $("try").hidden = !state.engine;
  if (!state.engine) return;
  const { task, options, inputs, verification, flavor, tensorrt_version, targets, assumptions, notes, quantization, self_check } = state.engine.manifest;
  const shapes = inputs.map(({ name, max_shape }) => `${name} up to ${max_shape.join("×")}`).join(", ");
  $("engine-facts").textContent = `${task}, ${options.precision}, ${shapes}. Built with ${flavor} ${tensorrt_version} for ${targets.join(", ")}.`;
  Object.assign($("verdict"), { textContent: verification.status, className: `badge ${verification.status}` });
  const later = self_check ? "It checks itself when it first loads on each kind of GPU." : "It keeps no answers to check itself against.";
  $("engine-run").textContent = `The engine itself ${verification.engine_run ? `ran on the ${verification.ran_on}` : "was not run"} when it was built. ${later}`;
  const row = ({ what, metric, measured, limit }) =>
    element("tr", {}, ...[`${what}: ${metric}`, Number(measured.toPrecision(2)), limit].map((cell) => element("td", {}, cell)));
  $("checks").hidden = !verification.checks.length;
  $("checks").tBodies[0].replaceChildren(...verification.checks.map(row));
  const batches = verification.batches.length ? `, at batch ${verification.batches.join(", ")}` : "";
  const samples = verification.samples ? [`Checked with ${verification.samples} on ${verification.ran_on}${batches}.`] : [];
  $("notes").replaceChildren(...[...samples, ...quantizationNotes(quantization), ...verification.notes, ...assumptions, ...notes].map((note) => element("li", {}, note)));
  $("photo-drop").hidden = !takesPhotos();
  await reporting("predict-error", predict)();
}

const reference = () => state.engine.names[0] ?? state.engine.id;
const targetOf = ({ manifest: { targets } }) => (targets.length > 1 ? "portable" : targets[0]);
const sharesItsName = () => state.engines.filter(({ names }) => names.includes(reference())).length > 1;
const fileStem = () => (sharesItsName() ? `${reference()}.${targetOf(state.engine)}` : reference());
const takesPhotos = () => state.engine.manifest.task === "classify" || state.engine.manifest.options.nms !== "none";

function showCurl() {
  const key = session.key ? ' -H "Authorization: Bearer $KEY"' : "";
  const url = (path) => `'${new URL(path, location.href).href.replaceAll("'", "%27")}'`;
  $("curl").textContent = takesPhotos()
    ? `curl${key} -F image=@photo.jpg ${url(`v1/engines/${reference()}/predict`)}`
    : `curl${key} ${url(`v2/models/${reference()}`)}`;
  $("copy").textContent = "Copy curl command";
}

async function predict() {
  const turn = ++state.prediction;
  const [photo] = $("photo").files;
  showCurl();
  clearResult();
  $("predict-status").textContent = "";
  if (!photo || !takesPhotos()) return;
  $("predict-status").textContent = "Running";
  const answer = await json(`v1/engines/${state.engine.id}/predict`, { method: "POST", body: photo }).finally(() => {
    if (turn === state.prediction) $("predict-status").textContent = "";
  });
  if (turn !== state.prediction) return; // a later photo or engine has taken over
  const [result] = answer.results;
  showResult(photo, result);
  const outcome = result.classes ? "Classified" : `${result.detections.length} found`;
  $("predict-status").textContent = `${outcome} on ${answer.device}${answer.device === "cpu" ? ", by the reference executor" : ""}`;
}

async function copyCurl() {
  getSelection().selectAllChildren($("curl")); // over plain HTTP there is no clipboard, so leave it selected
  await navigator.clipboard?.writeText($("curl").textContent);
  $("copy").textContent = navigator.clipboard ? "Copied" : "Selected: now copy it";
}

for (const zone of document.querySelectorAll(".drop")) {
  zone.ondragover = (event) => {
    event.preventDefault();
    zone.classList.add("over");
  };
  zone.ondragleave = () => zone.classList.remove("over");
  zone.ondrop = (event) => {
    event.preventDefault();
    zone.classList.remove("over");
    if (!event.dataTransfer.files.length) return; // dragged text must not clear the chosen file
    zone.control.files = event.dataTransfer.files;
    zone.control.dispatchEvent(new Event("change"));
  };
}

// A file that misses its zone would otherwise be opened or downloaded by the browser.
document.ondragover = document.ondrop = (event) => {
  if (event.dataTransfer.types.includes("Files") && event.target.type !== "file") event.preventDefault();
};

session.onUnauthorized = () => {
  $("key-form").hidden = false;
  $("key").focus();
};
$("key-form").onsubmit = reporting("key-error", async () => {
  session.key = $("key").value.trim();
  await listEngines();
  $("key-form").hidden = true;
  $("engine-error").textContent = "";
  $("build-form").elements.model.focus();
});
$("build-form").onsubmit = reporting("build-error", build);
$("cancel").onclick = reporting("build-error", () => request(`v1/builds/${state.buildId}`, { method: "DELETE" }));
$("engines").onchange = reporting("engine-error", showEngine);
$("download-plan").onclick = reporting("engine-error", () => download(`v1/engines/${state.engine.id}/plan`, `${fileStem()}.engine`));
$("download-bundle").onclick = reporting("engine-error", () => download(`v1/engines/${state.engine.id}/bundle`, `${fileStem()}.zip`));
$("photo").onchange = reporting("predict-error", predict);
$("copy").onclick = reporting("predict-error", copyCurl);

reporting("engine-error", async () => {
  const { device, version } = await json("healthz");
  $("server").textContent = `${version}, serving on ${device}`;
  await addOptionFields();
  await listEngines();
})();
