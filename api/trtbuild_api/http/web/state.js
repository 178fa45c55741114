// The server's state, as last read. Everything else draws from this, and whatever changes the server reads it again.

import { allPages, json, session } from "./api.js";
import { setText } from "./dom.js";

const EVERY_MS = 2000;
const REST = 10; // times as long as a reading took, so that an open page is no load on a large store
const [PATIENCE_MS, LONGEST_REST_MS] = [60_000, 15_000];
const BUILDS_LISTED = 100; // the most that the list shows of an engine's builds
export const BUILDS_STEP = 5;

// `histories` are of the names that the chosen engine has or had. `awaited` has, by id, who waits for a build to end.
export const state = {
  engines: [], chosen: null, deletedId: null, histories: [],
  builds: [], buildsWanted: BUILDS_STEP, hasOlderBuilds: false, awaited: new Map(),
  onChange() {},
};
let [reading, seenRunning, timer] = [Promise.resolve(), [], 0];

export const isUnfinished = ({ status }) => status === "queued" || status === "running";
export const enginesOf = (buildId) => state.engines.filter(({ build_ids: ids }) => ids.includes(buildId));
export const buildingUnder = (name) => state.builds.filter((build) => isUnfinished(build) && build.name === name);
export const unlessGone = (error) => (error.status === 404 ? null : Promise.reject(error));

// Resolves once the page shows a state that is no older than this call.
export const refresh = () => (reading = reading.catch(() => {}).then(() => read(false)));

export async function choose(engineId) {
  const find = () => state.engines.find(({ id }) => id === engineId);
  if (!find()) await refresh();
  if (!find()) throw new Error("That engine has been deleted.");
  Object.assign(state, { chosen: find(), deletedId: null }).onChange();
  await refresh();
}

// Builds come first, so that a build which has ended is never shown before its engine and its name.
async function read(isRepeat) {
  const options = { signal: AbortSignal.timeout(PATIENCE_MS) };
  const builds = session.mayBuild ? await readBuilds(options) : { builds: [] };
  const whole = (engine) => (engine.build_ids.length < BUILDS_LISTED ? engine : json(`v1/engines/${engine.id}`, options));
  const engines = await Promise.all((await allPages("v1/engines", options)).items.map(whole));
  const same = () => engines.find(({ id }) => id === state.chosen?.id);
  const chosen = () => same() ?? engines.find(({ names }) => names.length) ?? engines[0];
  const earlier = state.histories.filter((record) => hasHad(record, chosen())).map(({ name }) => name);
  const names = new Set([...(chosen()?.names ?? []), ...earlier.filter((name) => engines.some(({ names }) => names.includes(name)))]);
  const records = [...(session.hasStore ? names : [])].sort().map((name) => allPages(`v1/names/${name}`, options, "history").catch(unlessGone));
  const histories = (await Promise.all(records)).filter(Boolean);
  const agrees = ({ name, build_id: id }) => engines.some((engine) => engine.names.includes(name) && engine.build_ids.includes(id));
  if (!histories.every(agrees) && !isRepeat) return read(true); // a name moved between the two requests
  if (state.chosen && !same()) state.deletedId = state.chosen.id;
  Object.assign(state, builds, { engines, histories, chosen: chosen() }).onChange();
  setText("offline", "");
}

export const hasHad = ({ history }, engine) => history.some(({ build_id: id }) => engine?.build_ids.includes(id));

// Asked in the order that a build goes through, so that none slips between two lists. One that was seen running stays
// listed for a while after its end, however many have been started since.
async function readBuilds(options) {
  const queued = await allPages("v1/builds?status=queued", options);
  const running = await allPages("v1/builds?status=running", options);
  const recent = await json(`v1/builds?limit=${state.buildsWanted}`, options);
  const builds = new Map([queued, running, recent].flatMap(({ items }) => items).map((build) => [build.id, build]));
  seenRunning = [...new Set([...running.items.map(({ id }) => id), ...seenRunning])].slice(0, running.items.length + BUILDS_STEP);
  for (const id of [...state.awaited.keys(), ...seenRunning]) {
    if (!builds.has(id)) builds.set(id, await json(`v1/builds/${id}`, options).catch(unlessGone));
  }
  const rank = ({ status }) => ({ running: 0, queued: 1 })[status] ?? 2;
  const sorted = [...builds.values()].filter(Boolean).sort((a, b) => rank(a) - rank(b) || new Date(b.created_at) - new Date(a.created_at));
  return { builds: sorted, hasOlderBuilds: Boolean(recent.next) };
}

// Reads again and again while the tab can be seen, and at once when the user comes back to it.
export async function follow() {
  const started = performance.now();
  if (!document.hidden && session.isOpen) {
    await refresh().catch((error) => error.status !== 401 && setText("offline", `This page may be out of date. ${error.message}`));
  }
  clearTimeout(timer);
  timer = setTimeout(follow, Math.max(EVERY_MS, Math.min(REST * (performance.now() - started), LONGEST_REST_MS)));
}

document.addEventListener("visibilitychange", follow);
