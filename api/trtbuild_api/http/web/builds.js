// Recent builds, with their progress and errors. The server holds all of it, so a reload loses nothing.

import { download, events, request, withoutRoutes } from "./api.js";
import { $, badge, button, element, fill, reporting, reveal, setText, when } from "./dom.js";
import { viewEngine } from "./engines.js";
import { pointName } from "./moves.js";
import { BUILDS_STEP, buildingUnder, choose, enginesOf, isUnfinished, refresh, state } from "./state.js";

export const CANDIDATE_TAG = "for=";
const MOST_STREAMS = 2; // a browser's tabs share six connections to a server, and a video takes two

const meters = new Map();
const followed = new Map();

const wantedName = ({ tags }) => tags.find((tag) => tag.startsWith(CANDIDATE_TAG))?.slice(CANDIDATE_TAG.length);
const action = (text, act) => button(text, reporting("builds-error", act));
const rowOf = ({ id }) => [...$("builds").children].find(({ rowId }) => rowId === id);

$("more-builds").onclick = reporting("builds-error", () => {
  state.buildsWanted += BUILDS_STEP;
  return refresh();
});

document.addEventListener("visibilitychange", () => document.hidden && followed.forEach((stream) => stream.abort()));

// Resolves to the build once it has ended, and so has any other that would then take its name away again.
export function ended({ id }) {
  const ending = new Promise((resolve) => state.awaited.set(id, resolve));
  refresh().catch(() => {}); // the page goes on trying
  return ending;
}

// The user is taken to the build's row, and then to its outcome, unless they have turned to something else.
// `focused` had the focus when the upload began.
export async function watchBuild(started, focused) {
  const ending = ended(started);
  await refresh().then(() => focused === document.activeElement && reveal(rowOf(started)), () => {}); // it has started, even if it cannot be shown yet
  ending.then((build) => {
    const isWatching = $("recent").contains(document.activeElement);
    setText("announcement", `Build ${build.status}`);
    if (build.status === "succeeded") return finish(build, isWatching);
    rowOf(build)?.querySelector("details")?.toggleAttribute("open", true);
    if (isWatching) reveal(rowOf(build));
  }).catch((error) => reporting("builds-error", () => Promise.reject(error))());
}

// Another engine would wipe the thresholds, and a question would take the keys that were meant for a field.
async function finish(build, isWatching) {
  if (document.activeElement.closest("#try, dialog, input, select, textarea")) return;
  await (isWatching ? viewEngine : choose)(build.engine_ids[0]);
  if (wantedName(build)) await pointName(wantedName(build), build.id);
}

export function showBuilds() {
  $("recent").hidden = !state.builds.length;
  $("more-builds").hidden = !state.hasOlderBuilds;
  const rows = state.builds.map((build) => {
    const name = build.name ?? wantedName(build);
    const engines = enginesOf(build.id);
    return { id: build.id, build, name, hasEngine: engines.length > 0, isLive: engines.some(({ names }) => names.includes(name)) };
  });
  fill($("builds"), rows, newRow);
  for (const build of state.builds) {
    if (isUnfinished(build) && !document.hidden && !followed.has(build.id) && followed.size < MOST_STREAMS) showProgress(build);
    if (isUnfinished(build)) continue;
    meters.delete(build.id);
    if (build.status === "succeeded" && buildingUnder(wantedName(build)).length) continue;
    state.awaited.get(build.id)?.(build);
    state.awaited.delete(build.id);
  }
}

function meterOf({ id, filename }) {
  if (!meters.has(id)) meters.set(id, [element("progress", { ariaLabel: `Progress of ${filename}` }), element("small", { role: "status" })]);
  return meters.get(id);
}

function newRow({ build, name, hasEngine, isLive }) {
  const { id, filename, status, error, cached } = build;
  const facts = [name && filename, when(build.created_at), cached && "already stored", name && hasEngine && (isLive ? "live" : "not live")];
  return element(
    "li",
    { tabIndex: -1 },
    element("div", { className: "heading" }, element("strong", {}, name ?? filename), badge(status)),
    element("small", {}, `${facts.filter(Boolean).join(", ")}\n${id}`),
    ...(isUnfinished(build) ? meterOf(build) : []),
    error && element("details", { open: build === state.builds[0] }, element("summary", {}, "Why it failed"), element("p", { className: "error" }, withoutRoutes(error))),
    element(
      "div",
      { className: "row" },
      isUnfinished(build) && action("Cancel", () => request(`v1/builds/${id}`, { method: "DELETE" }).finally(refresh)),
      hasEngine && action("View", () => viewEngine(build.engine_ids[0])),
      hasEngine && name && !isLive && action("Make live", () => pointName(name, id)),
      status === "failed" && action("Download log", () => download(`v1/builds/${id}/log`, `${id}.log`)),
    ),
  );
}

// If a restart or a proxy cuts the stream, the next reading of the builds opens another.
async function showProgress(build) {
  const [bar, message] = meterOf(build);
  followed.set(build.id, new AbortController());
  try {
    for await (const { kind, data } of events(`v1/builds/${build.id}/events`, { signal: followed.get(build.id).signal })) {
      if (kind === "status") {
        if (data.status !== build.status) await refresh();
        continue;
      }
      message.textContent = data.target ? `${data.target}: ${data.message}` : data.message;
      if (data.fraction == null) bar.removeAttribute("value");
      else bar.value = data.fraction;
    }
  } catch {
    message.textContent = "Reconnecting";
  }
  followed.delete(build.id);
}
