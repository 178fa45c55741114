// The request that the page makes, as a command to copy. The key is left out.

import { session } from "./api.js";
import { $, reporting, setText } from "./dom.js";

const quoted = (word) => `'${word.replaceAll("'", "'\\''")}'`;

// The body is the file `filename`, if there is one.
export function showCurl(path, filename, isStream) {
  const words = [
    "curl",
    isStream && "-N",
    session.key && '-H "Authorization: Bearer $KEY"',
    filename && `--data-binary ${quoted(filename === "-" ? "@./-" : `@${filename}`)}`,
    quoted(new URL(path, location.href).href),
  ];
  setText("curl", words.filter(Boolean).join(" "));
  setText("copy", "Copy curl command");
}

$("copy").onclick = reporting("predict-error", async () => {
  getSelection().selectAllChildren($("curl")); // over plain HTTP there is no clipboard, so leave it selected
  const copied = await navigator.clipboard?.writeText($("curl").textContent).then(() => true, () => false);
  $("copy").textContent = copied ? "Copied" : "Selected: now copy it";
});
