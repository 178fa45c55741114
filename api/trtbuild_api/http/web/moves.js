// Moving or deleting a live name. The question shows the server's present state, and an answer holds only for that state.

import { json, request } from "./api.js";
import { confirmed, when } from "./dom.js";
import { scoreOf, viewEngine } from "./engines.js";
import { buildingUnder, enginesOf, refresh, unlessGone } from "./state.js";

const CHANGED = "The name changed while you were deciding, so nothing was done. This is how it stands now.";

export const pointName = (name, buildId) => move(name, "PUT", "", { build_id: buildId }, `Move the name ${name}?`);
export const rollBack = (name) => move(name, "POST", "/rollback", {}, `Roll the name ${name} back?`);

async function described(buildId) {
  if (!buildId) return "Nothing";
  const { filename, created_at: time } = await json(`v1/builds/${buildId}`);
  return [filename, when(time), buildId, ...enginesOf(buildId).slice(0, 1).map(scoreOf)].join("\n");
}

async function move(name, method, route, target, question) {
  const send = (query, body) =>
    json(`v1/names/${encodeURIComponent(name)}${route}?${query}`, { method, headers: { "Content-Type": "application/json" }, body: JSON.stringify(body) });
  const planned = () => send("dry_run=true", target).finally(refresh);
  for (let [plan, notice] = [await planned()]; ; notice = CHANGED) {
    if (plan.previous_build_id === plan.build_id && !route) return viewEngine(plan.engine_ids[0]);
    if (!(await agreesTo(plan, question, notice))) return;
    // The server checks where the name is. A second dry run also catches a new gate, or another version to go back to.
    const agreed = JSON.stringify(plan);
    if (agreed !== JSON.stringify((plan = await planned()))) continue;
    try {
      await send(`force=${plan.refused}`, { ...target, expected_build_id: plan.previous_build_id ?? "none" });
      return await viewEngine(plan.engine_ids[0]);
    } catch (error) {
      if (error.status !== 409 || agreed === JSON.stringify((plan = await planned()))) throw error;
    }
  }
}

async function agreesTo(plan, question, notice) {
  const { name, changes, failures, unloadable, refused } = plan;
  const same = changes.length || !plan.previous_build_id ? "" : " The task, classes, tensors, thresholds and preprocessing stay the same.";
  return confirmed({
    question,
    facts: [["Live now", await described(plan.previous_build_id)], ["Afterwards", await described(plan.build_id)]],
    explanation: `Every client that uses it gets the other engine at once.${same}`,
    warnings: [
      notice,
      ...changes.map(({ message }) => message),
      plan.protected && changes.length && `${name} is protected against such changes.`,
      ...failures.map((failure, index) => (index ? failure : `The gate holds it back. ${failure}`)),
      unloadable && `This server cannot load it. ${unloadable}`,
      ...buildingUnder(name).map(({ filename }) => `${filename} is still building under this name, and will take it when it ends.`),
    ],
    agreement: refused ? "Move it anyway" : "Move the name",
  });
}

export async function deleteName(name) {
  const present = () => json(`v1/names/${name}?limit=1`).catch(unlessGone).finally(refresh);
  for (let [record, notice] = [await present()]; record; notice = CHANGED) {
    const isAgreed = await confirmed({
      question: `Delete the name ${name}?`,
      facts: [["Live now", await described(record.build_id)]],
      explanation: `Every client of ${name} gets an error from then on. Its history goes, and its engines stay.`,
      warnings: [notice, record.protected && `${name} is protected.`, record.gate && `${name} has a gate.`],
      agreement: "Delete",
    });
    if (!isAgreed) return;
    if (JSON.stringify(record) !== JSON.stringify((record = await present()))) continue;
    const query = `force=${Boolean(record.protected || record.gate)}&expected_build_id=${record.build_id}`;
    return request(`v1/names/${name}?${query}`, { method: "DELETE" }).finally(refresh);
  }
}
