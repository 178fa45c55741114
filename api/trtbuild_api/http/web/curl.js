// The request that the page makes, as a command to copy. The key is left out.

import { session } from "./api.js";
import { $, reporting } from "./dom.js";

export function showCurl(path, ...flags) {
  const key = session.key ? ['-H "Authorization: Bearer $KEY"'] : [];
  const url = `'${new URL(path, location.href).href.replace(/\?$/, "").replaceAll("'", "%27")}'`;
  $("curl").textContent = ["curl", ...key, ...flags, url].join(" ");
  $("copy").textContent = "Copy curl command";
}

$("copy").onclick = reporting("predict-error", async () => {
  getSelection().selectAllChildren($("curl")); // over plain HTTP there is no clipboard, so leave it selected
  const copied = await navigator.clipboard?.writeText($("curl").textContent).then(() => true, () => false);
  $("copy").textContent = copied ? "Copied" : "Selected: now copy it";
});
