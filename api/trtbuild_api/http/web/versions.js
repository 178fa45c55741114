// A name's versions: every build that it has pointed at.

import { allPages, request } from "./api.js";
import { $, badge, button, confirmed, element, reporting, when } from "./dom.js";
import { chooseEngine, deleteEngines, listEngines, stored } from "./engines.js";
import { pointName, rollBack } from "./moves.js";
import { scoreText } from "./report.js";

let [shown, turn] = [[], 0];

const enginesOf = (buildId) => stored.engines.filter(({ build_ids }) => build_ids.includes(buildId));
const action = (text, act) => button(text, reporting("engine-error", act));

// An earlier version has no name of its own, so the list that led to it stays.
export async function showVersions(engine) {
  const own = ++turn;
  const live = new Set(stored.engines.flatMap(({ names }) => names));
  const had = ({ name, history }) => live.has(name) && history.some(({ build_id }) => engine.build_ids.includes(build_id));
  const names = new Set([...engine.names, ...shown.filter(had).map(({ name }) => name)]);
  const records = await Promise.all([...names].map((name) => allPages(`v1/names/${name}`, "history")));
  if (own !== turn) return;
  shown = records;
  const hadFocus = $("versions").contains(document.activeElement);
  $("versions").replaceChildren(...records.map(section));
  if (hadFocus) ($("versions").querySelector("[aria-current]") ?? $("engines")).focus();
}

function section(record) {
  const { name, history } = record;
  const firstMoves = history.filter((move) => move === history.findLast(({ build_id }) => build_id === move.build_id));
  const undoable = history.find(({ cause, undone }) => cause !== "rollback" && !undone);
  const previous = firstMoves.find(({ build_id }) => build_id === undoable?.previous_build_id && enginesOf(build_id).length);
  return element(
    "section",
    {},
    element("h3", {}, `Versions of ${name} `, record.protected && badge("protected")),
    element("ol", { className: "entries" }, ...firstMoves.map((move) => row(record, move))),
    element(
      "div",
      { className: "row" },
      previous && action("Roll back", () => showAfter(rollBack(name, previous.filename), previous.build_id)),
      action("Delete name", () => deleteName(record)),
    ),
  );
}

function row({ name, build_id: liveId }, { build_id: buildId, filename, moved_at: movedAt }) {
  const engines = enginesOf(buildId);
  const [engine] = engines;
  const isShown = engines.includes(stored.chosen);
  const mark = buildId === liveId ? badge("live") : !engine && badge("deleted");
  const facts = [when(movedAt), engine?.manifest.options.precision, engine?.evaluation && scoreText(engine.evaluation.score)];
  const actions = engine && [
    !isShown && action("View", () => chooseEngine(engine.id)),
    buildId !== liveId && action("Make live", () => showAfter(pointName(name, buildId, filename), buildId)),
    engines.every(({ names }) => !names.length) && action("Delete", () => deleteEngines(engines, `Delete this build of ${filename}?`)),
  ];
  return element(
    "li",
    isShown ? { ariaCurrent: "true", tabIndex: -1 } : {},
    element("div", { className: "heading" }, element("strong", {}, filename), mark),
    element("small", {}, facts.filter(Boolean).join(", ")),
    actions && element("div", { className: "row" }, ...actions),
  );
}

async function showAfter(moved, buildId) {
  if (await moved) await listEngines(enginesOf(buildId)[0].id);
}

async function deleteName({ name, protected: isProtected }) {
  const explanation = `Every client of ${name} gets an error from then on. Its history goes, and its engines stay.`;
  if (!(await confirmed(`Delete the name ${name}?`, explanation, "Delete", isProtected ? [`${name} is protected.`] : []))) return;
  await request(`v1/names/${name}?force=${isProtected}`, { method: "DELETE" });
  await listEngines();
}
