// The stored engines, and which of them the page shows.

import { allPages, download, request } from "./api.js";
import { $, confirmed, element, reporting, when } from "./dom.js";

export const stored = { engines: [], chosen: null, onChosen() {} };
let turn = 0;

export const referenceOf = ({ names, id }) => names[0] ?? id;
const targetOf = ({ manifest: { targets } }) => (targets.length > 1 ? "portable" : targets[0]);

function optionFor(engine) {
  const title = engine.names.join(", ") || when(engine.created_at);
  const mark = engine.unloadable ? ", cannot be loaded" : "";
  return element("option", { value: engine.id }, `${title}, ${targetOf(engine)}${mark} (${engine.id})`);
}

export async function listEngines(wantedId) {
  const own = ++turn;
  const { items } = await allPages("v1/engines");
  if (own !== turn) return;
  const named = items.filter(({ names }) => names.length);
  const groups = [["Live names", named], ["Earlier versions and unnamed engines", items.filter(({ names }) => !names.length)]];
  const group = ([label, engines]) => element("optgroup", { label }, ...engines.map(optionFor));
  $("engines").replaceChildren(...groups.filter(([, engines]) => engines.length).map(group));
  stored.engines = items;
  const found = items.find(({ id }) => id === (wantedId ?? stored.chosen?.id));
  await chooseEngine((found ?? named[0] ?? items[0])?.id);
  if (wantedId && !found) throw new Error("That engine has been deleted.");
}

export async function chooseEngine(engineId) {
  $("engines").value = engineId;
  stored.chosen = stored.engines.find(({ id }) => id === engineId);
  $("no-engine").hidden = Boolean(stored.chosen);
  $("engine-view").hidden = $("try").hidden = !stored.chosen;
  if (!stored.chosen) return;
  $("delete-engine").hidden = stored.chosen.names.length > 0;
  await stored.onChosen(stored.chosen);
}

export async function deleteEngines(engines, question) {
  const explanation = "Its plan, stored weights and scores are removed for good, and no name can go back to it.";
  if (!(await confirmed(question, explanation, "Delete"))) return;
  for (const { id } of engines) await request(`v1/engines/${id}`, { method: "DELETE" });
  await listEngines();
  $("engine-title").focus();
}

function save(route, suffix) {
  const reference = referenceOf(stored.chosen);
  const sharesItsName = stored.engines.filter(({ names }) => names.includes(reference)).length > 1;
  const stem = sharesItsName ? `${reference}.${targetOf(stored.chosen)}` : reference;
  return download(`v1/engines/${stored.chosen.id}/${route}`, `${stem}.${suffix}`);
}

$("engines").onchange = reporting("engine-error", () => chooseEngine($("engines").value));
$("download-plan").onclick = reporting("engine-error", () => save("plan", "engine"));
$("download-bundle").onclick = reporting("engine-error", () => save("bundle", "zip"));
$("delete-engine").onclick = reporting("engine-error", () => deleteEngines([stored.chosen], `Delete ${stored.chosen.id}?`));
