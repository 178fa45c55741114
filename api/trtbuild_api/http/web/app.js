// Starts the page, and asks for a key when the server wants one.

import { json, request, session } from "./api.js";
import { showBuilds } from "./builds.js";
import { $, reporting, reveal, setText } from "./dom.js";
import { showDownloads } from "./downloads.js";
import { showEngines } from "./engines.js";
import { setUpFileInputs } from "./files.js";
import { showReport } from "./report.js";
import { follow, refresh, state } from "./state.js";
import { setUpBuildForm } from "./submit.js";
import { setUpThresholds } from "./thresholds.js";
import { tryEngine } from "./trial.js";
import { showVersions } from "./versions.js";

const ONLY_INFERS = "This key may try engines on images and videos, and read their reports. It may not build, download, move or delete.";
const ONLY_BUILDS = "This key may build, download, move and delete. It may not try engines on images or videos.";

state.onChange = () => {
  showBuilds();
  showEngines();
  if (!state.chosen) return;
  showReport(state.chosen);
  showDownloads(state.chosen);
  showVersions();
  tryEngine(state.chosen);
};

// The server says what a key may do by allowing or refusing a request of each scope.
async function start() {
  const isAllowed = (path) => request(path).then(() => true, (error) => (error.status === 403 && session.needsKey ? false : Promise.reject(error)));
  const mayInfer = await isAllowed("v2");
  const mayBuild = session.hasStore && (await isAllowed("v1/builds?limit=1"));
  Object.assign(session, { mayInfer, mayBuild, isOpen: true });
  setText("rights", !mayInfer ? ONLY_BUILDS : session.hasStore && !mayBuild ? ONLY_INFERS : "");
  $("key-rights").hidden = !$("rights").textContent;
  $("building").hidden = $("stored-actions").hidden = !mayBuild;
  $("key-form").hidden = true;
  await refresh();
}

function askForKey() {
  $("key-form").hidden = false;
  reveal($("key"), $("key-form"));
}

session.onUnauthorized = () => {
  session.isOpen = false;
  askForKey();
};
$("change-key").onclick = askForKey;

$("key-form").onsubmit = reporting("key-error", async () => {
  const refusal = (message) => Object.assign(new Error(message), { control: $("key") });
  session.key = $("key").value.trim();
  session.isOpen = false;
  if (!/^[!-~]+$/.test(session.key)) {
    session.key = "";
    throw refusal("A key has no spaces, curly quotes or accents. Paste the key by itself.");
  }
  await start().catch(({ message }) => Promise.reject(refusal(message)));
  $("key").value = "";
  reveal($($("key-rights").hidden ? (session.mayBuild ? "model" : "engine-title") : "key-rights"));
});

setUpFileInputs();
reporting("engine-error", async () => {
  const [{ device, version }, schema] = await Promise.all([json("healthz"), json("openapi.json")]);
  $("server").textContent = `${version}, serving on ${device}`;
  session.needsKey = "security" in schema;
  session.hasStore = "/v1/builds" in schema.paths; // a server of named bundles has none
  if (session.hasStore) setUpBuildForm(schema);
  $("building").hidden = !session.hasStore;
  setUpThresholds(schema);
  await start().catch((error) => error.status === 401 || Promise.reject(error)).finally(follow);
})();
