// Starts the page, and asks for a key when the server wants one.

import { json, session } from "./api.js";
import { listBuilds } from "./builds.js";
import { $, reporting } from "./dom.js";
import { listEngines, stored } from "./engines.js";
import { setUpFileInputs } from "./files.js";
import { showReport } from "./report.js";
import { setUpBuildForm } from "./submit.js";
import { setUpThresholds } from "./thresholds.js";
import { tryEngine } from "./trial.js";
import { showVersions } from "./versions.js";

async function listEverything() {
  await listEngines();
  if (session.builds) await listBuilds();
}

stored.onChosen = (engine) => {
  showReport(engine);
  tryEngine(engine);
  return session.builds && showVersions(engine);
};

session.onUnauthorized = () => {
  $("key-form").hidden = false;
  $("key").focus();
};

$("key-form").onsubmit = reporting("key-error", async () => {
  const key = $("key").value.trim();
  if (!/^[!-~]+$/.test(key)) throw new Error("A key has no spaces, curly quotes or accents. Paste the key by itself.");
  session.key = key;
  await listEverything();
  $("key-form").hidden = true;
  (session.builds ? $("build-form").elements.model : $("engines")).focus();
});

setUpFileInputs();
reporting("engine-error", async () => {
  const [{ device, version }, schema] = await Promise.all([json("healthz"), json("openapi.json")]);
  $("server").textContent = `${version}, serving on ${device}`;
  session.builds = "/v1/builds" in schema.paths; // a server of named bundles has no store
  if (session.builds) setUpBuildForm(schema);
  else $("building").hidden = $("stored-actions").hidden = true;
  setUpThresholds(schema);
  await listEverything();
})();
