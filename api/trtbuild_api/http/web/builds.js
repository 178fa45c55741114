// Recent builds, with their progress and errors. The server holds all of it, so a reload loses nothing.

import { download, events, json, request } from "./api.js";
import { $, badge, button, element, reporting, when } from "./dom.js";
import { listEngines, stored } from "./engines.js";
import { pointName } from "./moves.js";

export const CANDIDATE_TAG = "for=";
const STEP = 5;
const MOST_STREAMS = 3; // a browser has six connections to a server
const RETRY_MS = 1000;

const rows = new Map();
const followed = new Set();
const startedHere = new Set();
let [shown, turn] = [STEP, 0];

const isUnfinished = ({ status }) => status === "queued" || status === "running";
const wantedName = ({ tags }) => tags.find((tag) => tag.startsWith(CANDIDATE_TAG))?.slice(CANDIDATE_TAG.length);
const action = (text, act) => button(text, reporting("builds-error", act));

$("more-builds").onclick = reporting("builds-error", () => {
  shown += STEP;
  return listBuilds();
});

export async function watchBuild(build) {
  startedHere.add(build.id);
  await listBuilds();
  rows.get(build.id)?.scrollIntoView({ block: "nearest" });
}

export async function listBuilds() {
  const own = ++turn;
  const page = await json(`v1/builds?limit=${shown}`, { optional: true }).catch((error) => {
    if (error.status === 403) return { items: [] };
    throw error;
  });
  if (own !== turn) return;
  $("recent").hidden = !page.items.length;
  $("more-builds").hidden = !page.next;
  const focused = document.activeElement;
  const hadFocus = $("builds").contains(focused);
  $("builds").replaceChildren(...page.items.map(rowFor));
  for (const error of $("builds").querySelectorAll("details")) error.open = error.parentNode === $("builds").firstChild;
  if (hadFocus) (focused.isConnected ? focused : $("recent-title")).focus();
  for (const build of page.items.toReversed()) {
    if (isUnfinished(build) && !followed.has(build.id) && followed.size < MOST_STREAMS) {
      reporting("builds-error", () => follow(build))();
    } else if (!isUnfinished(build) && startedHere.delete(build.id)) {
      reporting("builds-error", () => finish(build))();
    }
  }
}

// A row is kept while its build runs, and so are its progress and the keyboard's focus.
function rowFor(build) {
  const isKept = isUnfinished(build) && rows.has(build.id);
  if (!isKept) rows.set(build.id, newRow(build));
  rows.get(build.id).querySelector(".badge").replaceWith(badge(build.status));
  return rows.get(build.id);
}

function newRow(build) {
  const { id, filename, status, error, cached, engine_ids: engineIds } = build;
  const name = build.name ?? wantedName(build);
  const isLive = stored.engines.some((engine) => engineIds.includes(engine.id) && engine.names.includes(name));
  return element(
    "li",
    {},
    element("div", { className: "heading" }, element("strong", {}, name ?? filename), badge(status)),
    element("small", {}, [name && filename, when(build.created_at), cached && "already stored"].filter(Boolean).join(", ")),
    isUnfinished(build) && element("progress", { ariaLabel: `Progress of ${filename}` }),
    isUnfinished(build) && element("small", { role: "status" }),
    error && element("details", {}, element("summary", {}, "Why it failed"), element("p", { className: "error" }, error)),
    element(
      "div",
      { className: "row" },
      isUnfinished(build) && action("Cancel", () => request(`v1/builds/${id}`, { method: "DELETE" }).then(listBuilds)),
      engineIds.length > 0 && action("View", () => listEngines(engineIds[0])),
      engineIds.length > 0 && wantedName(build) && !isLive && action("Make live", () => promote(build)),
      status === "failed" && action("Download log", () => download(`v1/builds/${id}/log`, `${id}.log`)),
    ),
  );
}

// A build outlives its stream, which a restart or a proxy can cut.
async function follow(build) {
  const [bar, message] = ["progress", "[role=status]"].map((part) => rows.get(build.id).querySelector(part));
  followed.add(build.id);
  try {
    while (isUnfinished(build)) {
      try {
        for await (const { kind, data } of events(`v1/builds/${build.id}/events`)) {
          if (kind === "status") {
            build = data;
            if (isUnfinished(build)) rowFor(build);
            continue;
          }
          message.textContent = data.target ? `${data.target}: ${data.message}` : data.message;
          if (data.fraction == null) bar.removeAttribute("value");
          else bar.value = data.fraction;
        }
      } catch (error) {
        if (error.status < 500) throw error;
      }
      if (!isUnfinished(build)) break;
      message.textContent = "Reconnecting";
      await new Promise((resolve) => setTimeout(resolve, RETRY_MS));
    }
  } finally {
    followed.delete(build.id);
  }
  const isOwn = startedHere.delete(build.id);
  await listBuilds();
  if (isOwn) await finish(build);
  else if (build.status === "succeeded") await listEngines();
}

async function finish(build) {
  $("announcement").textContent = `Build ${build.status}`;
  if (build.status !== "succeeded") return;
  await listEngines(build.engine_ids[0]);
  if (wantedName(build)) await promote(build);
}

async function promote(build) {
  if (!(await pointName(wantedName(build), build.id, build.filename))) return;
  await listEngines(build.engine_ids[0]);
  await listBuilds();
}
