// Moving a live name: a dry run first, and a warning with what its clients would notice.

import { json } from "./api.js";
import { confirmed } from "./dom.js";

// These resolve to whether the name moved.
export function pointName(name, buildId, filename) {
  const options = { method: "PUT", headers: { "Content-Type": "application/json" }, body: JSON.stringify({ build_id: buildId }) };
  return move(`v1/names/${encodeURIComponent(name)}`, options, `Move the name ${name} to this build of ${filename}?`);
}

export const rollBack = (name, filename) =>
  move(`v1/names/${encodeURIComponent(name)}/rollback`, { method: "POST" }, `Roll the name ${name} back to the build of ${filename}?`);

async function move(path, options, question) {
  const plan = await json(`${path}?dry_run=true`, options);
  if (plan.previous_build_id === plan.build_id) throw new Error(`${plan.name} already points at this build.`);
  const warnings = [
    ...plan.changes.map(({ message }) => message),
    plan.unloadable && `This server cannot load it. ${plan.unloadable}`,
    plan.refused && `${plan.name} is protected against such changes.`,
  ].filter(Boolean);
  const same = plan.changes.length ? "" : " The task, classes and tensors stay the same.";
  const explanation = `Every client that uses it gets the other engine at once.${same}`;
  if (!(await confirmed(question, explanation, plan.refused ? "Move it anyway" : "Move the name", warnings))) return false;
  await json(`${path}?force=${plan.refused}`, options);
  return true;
}
