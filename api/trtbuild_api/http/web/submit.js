// The form that starts a build.

import { json } from "./api.js";
import { CANDIDATE_TAG, watchBuild } from "./builds.js";
import { $, reporting } from "./dom.js";
import { checkFields, field, inPageWords } from "./fields.js";
import { buildingUnder, refresh, state } from "./state.js";

const MAIN_OPTIONS = ["name", "precision", "size", "max_batch"];
const ASKED_INSTEAD = ["force", "expected_build_id"];

export function setUpBuildForm({ paths }) {
  const { properties } = paths["/v1/builds"].post.requestBody.content["multipart/form-data"].schema;
  for (const [name, schema] of Object.entries(properties)) {
    if (ASKED_INSTEAD.includes(name) || $("build-form").elements.namedItem(name)) continue;
    $(MAIN_OPTIONS.includes(name) ? "main-options" : "more-options").append(field("build", name, schema));
  }
  $("build-form").onsubmit = reporting("build-error", submit);
}

async function submit() {
  if ($("build").ariaDisabled === "true") return;
  if (!$("model").files.length) throw Object.assign(new Error("Choose a model first."), { control: $("model") });
  checkFields($("build-form"));
  $("build").ariaDisabled = true; // `disabled` would drop the keyboard's focus
  $("build-status").textContent = "Uploading and checking";
  const focused = document.activeElement;
  try {
    await watchBuild(await json("v1/builds", { method: "POST", body: await formToSend() }), focused);
  } catch (error) {
    throw inPageWords(error, $("build-form"));
  } finally {
    $("build").ariaDisabled = false;
    $("build-status").textContent = "";
  }
}

// What a move would change is known only once the engine exists, so a name that is live, or that a build is about to
// take, is held back until then. A free name is taken only if it is still free at the end.
async function formToSend() {
  const form = new FormData($("build-form"));
  const name = form.get("name").trim();
  if (name) await refresh();
  const isTaken = buildingUnder(name).length > 0 || state.engines.some(({ names }) => names.includes(name));
  form.set("name", isTaken ? "" : name);
  if (isTaken) form.append("tags", CANDIDATE_TAG + name);
  else if (name) form.set("expected_build_id", "none");
  return form;
}
