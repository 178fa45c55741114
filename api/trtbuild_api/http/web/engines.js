// The stored engines, and which of them the page shows.

import { request } from "./api.js";
import { $, badge, confirmed, element, fill, reporting, reveal, setText, when } from "./dom.js";
import { scoreText } from "./report.js";
import { choose, refresh, state } from "./state.js";

export const targetOf = ({ manifest: { targets } }) => (targets.length > 1 ? "portable" : targets[0]);
export const scoreOf = (engine) => (engine.evaluation ? scoreText(engine.evaluation.score) : "not scored");

function optionFor(engine) {
  const title = engine.names.join(", ") || `Not live, ${when(engine.created_at)}`;
  return [engine.id, `${title}, ${targetOf(engine)}${engine.unloadable ? ", cannot be loaded" : ""} (${engine.id})`];
}

export function showEngines() {
  const { engines, chosen, deletedId } = state;
  const groups = [["Live names", true], ["Earlier versions and unnamed engines", false]]
    .map(([label, isLive]) => [label, engines.filter(({ names }) => names.length > 0 === isLive).map(optionFor)])
    .filter(([, options]) => options.length);
  fill($("engines"), groups, ([label, options]) => element("optgroup", { label }, ...options.map(([value, text]) => element("option", { value }, text))));
  setText("engine-notice", deletedId ? `${deletedId} has been deleted.` : "");
  $("no-engine").hidden = Boolean(chosen);
  $("engine-view").hidden = $("try").hidden = !chosen;
  if (!chosen) return;
  if ($("engines").value !== chosen.id) $("engines").value = chosen.id;
  $("delete-engine").hidden = chosen.names.length > 0;
  fill($("engine-state"), [[chosen.names, chosen.created_at]], ([names, time]) => {
    const use = names.length ? `Clients of ${names.join(", ")} get this engine.` : "No name points at this engine.";
    return element("span", {}, names.length ? badge("live") : badge("not live", "idle"), ` ${use} Built ${when(time)}.`);
  });
}

export async function viewEngine(engineId) {
  await choose(engineId);
  reveal($("engine-title"), $("engine"));
}

export async function deleteEngines(engineIds, question) {
  await refresh();
  const engines = state.engines.filter(({ id }) => engineIds.includes(id));
  const [name] = engines.flatMap(({ names }) => names);
  if (name) throw new Error(`It has become live as ${name}, so it is not deleted.`);
  const facts = engines.map((engine) => ["Engine", `${engine.id}\nBuilt ${when(engine.created_at)}\n${scoreOf(engine)}, not live`]);
  const explanation = "Its plan, stored weights and scores are removed for good, and no name can go back to it.";
  if (!engines.length || !(await confirmed({ question, facts, explanation, agreement: "Delete" }))) return;
  await Promise.all(engines.map(({ id }) => request(`v1/engines/${id}`, { method: "DELETE" }))).finally(refresh);
  reveal($("engine-title"), $("engine"));
}

$("engines").onchange = reporting("engine-error", () => choose($("engines").value));
$("delete-engine").onclick = reporting("engine-error", () => deleteEngines([state.chosen.id], "Delete this engine?"));
