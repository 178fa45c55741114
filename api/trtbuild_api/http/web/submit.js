// The form that starts a build.

import { allPages, json } from "./api.js";
import { CANDIDATE_TAG, watchBuild } from "./builds.js";
import { $, reporting } from "./dom.js";
import { field } from "./fields.js";

const MAIN_OPTIONS = ["name", "precision", "size", "max_batch"];

export function setUpBuildForm({ paths }) {
  const { properties } = paths["/v1/builds"].post.requestBody.content["multipart/form-data"].schema;
  for (const [name, schema] of Object.entries(properties)) {
    if (name === "force" || $("build-form").elements.namedItem(name)) continue; // the page asks before it forces
    $(MAIN_OPTIONS.includes(name) ? "main-options" : "more-options").append(field("build", name, schema));
  }
  $("build-form").onsubmit = reporting("build-error", submit);
  // A browser cannot point at a wrong value that is folded away.
  $("more-options").addEventListener("invalid", ({ target }) => (target.closest("details").open = true), true);
}

async function submit() {
  if ($("build").ariaDisabled === "true") return;
  $("build").ariaDisabled = true; // `disabled` would drop the keyboard's focus
  $("build-status").textContent = "Uploading and checking";
  try {
    await watchBuild(await json("v1/builds", { method: "POST", body: await formToSend() }));
  } finally {
    $("build").ariaDisabled = false;
    $("build-status").textContent = "";
  }
}

// What a move would change is known only once the engine exists, so a live name is held back until then.
async function formToSend() {
  const form = new FormData($("build-form"));
  const name = form.get("name").trim();
  const isLive = name && (await allPages("v1/names")).items.some((stored) => stored.name === name);
  form.set("name", isLive ? "" : name);
  if (isLive) form.append("tags", CANDIDATE_TAG + name);
  return form;
}
