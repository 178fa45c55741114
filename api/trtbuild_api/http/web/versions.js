// A name's versions: every build that it has pointed at.

import { session } from "./api.js";
import { $, badge, button, element, fill, reporting, when } from "./dom.js";
import { deleteEngines, scoreOf, viewEngine } from "./engines.js";
import { deleteName, pointName, rollBack } from "./moves.js";
import { enginesOf, hasHad, state } from "./state.js";

const action = (text, act) => button(text, reporting("engine-error", act));

// An earlier version has no name of its own, so the list that led to it stays.
export function showVersions() {
  const records = state.histories.filter((record) => state.chosen.names.includes(record.name) || hasHad(record, state.chosen));
  const sections = records.map(({ name, history, gate, protected: isProtected }) => {
    const undoable = history.find(({ cause, undone }) => cause !== "rollback" && !undone);
    return { id: name, gate, isProtected, mayChange: session.mayBuild, canRollBack: enginesOf(undoable?.previous_build_id).length > 0 };
  });
  fill($("versions"), sections, section);
  records.forEach((record, index) => {
    const firstMoves = [...new Map(record.history.toReversed().map(({ build_id: id, filename }) => [id, filename]))].reverse();
    fill($("versions").children[index].querySelector("ol"), firstMoves.map(([id, filename]) => versionOf(record, id, filename)), row);
  });
}

function section({ id: name, gate, isProtected, mayChange, canRollBack }) {
  return element(
    "section",
    {},
    element("h3", {}, `Versions of ${name} `, isProtected && badge("protected"), " ", gate && badge("gate")),
    gate && element("small", {}, `A move may lose at most ${gate.max_drop} of the score, and ${gate.max_class_drop} for any class.`),
    element("ol", { className: "entries" }),
    mayChange && element("div", { className: "row" }, canRollBack && action("Roll back", () => rollBack(name)), action("Delete name", () => deleteName(name))),
  );
}

function versionOf({ name, build_id: liveId, history }, id, filename) {
  const engines = enginesOf(id);
  const [engine] = engines;
  const move = history.find(({ build_id: buildId }) => buildId === id);
  const facts = [`${id === liveId ? "Live since" : "Made live"} ${when(move.moved_at)}${move.forced ? ", by force" : ""}`, id];
  return {
    id, name, filename,
    facts: engine ? [...facts, `${engine.manifest.options.precision}, ${scoreOf(engine)}`] : facts,
    standing: id === liveId ? "live" : engine ? "not live" : "deleted",
    engineIds: engines.map((each) => each.id),
    isShown: engines.includes(state.chosen),
    isUnused: engines.every(({ names }) => !names.length),
  };
}

function row({ id, name, filename, facts, standing, engineIds, isShown, isUnused }) {
  const actions = standing !== "deleted" && [
    !isShown && action("View", () => viewEngine(engineIds[0])),
    session.mayBuild && standing !== "live" && action("Make live", () => pointName(name, id)),
    session.mayBuild && isUnused && action("Delete", () => deleteEngines(engineIds, `Delete the build ${id} of ${filename}?`)),
  ];
  return element(
    "li",
    { tabIndex: -1, ariaCurrent: isShown || null },
    element("div", { className: "heading" }, element("strong", {}, filename), badge(standing, standing === "live" ? "live" : "idle")),
    element("small", {}, facts.join("\n")),
    actions && element("div", { className: "row" }, ...actions),
  );
}
