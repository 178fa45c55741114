// What every part of the page uses. Text from the server or the user only ever becomes text nodes and property values.

export const $ = (id) => document.getElementById(id);

// Children that are not elements or text, such as the `false` of a condition, are left out.
export function element(tag, properties, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children.filter(Boolean));
  return made;
}

export const button = (text, onclick) => element("button", { type: "button", onclick }, text);
export const badge = (text, kind = text) => element("span", { className: `badge ${kind}` }, text);
export const when = (time) => new Date(time).toLocaleString(undefined, { dateStyle: "medium", timeStyle: "medium", hourCycle: "h23" });
export const counted = (count, noun) => `${count} ${noun}${count === 1 ? "" : "s"}`;
export const clamp = (value, least, most) => Math.min(Math.max(value, least), most);

// Writing the same text again would drop the user's selection, and a screen reader would repeat it.
export function setText(id, text) {
  if ($(id).textContent !== text) $(id).textContent = text;
}

// Gives `parent` a child for each of `rows`, which are plain data. A row that has not changed keeps its element, so
// drawing again disturbs nothing. If the focused element has to go, the same button of the same `id` takes its place.
export function fill(parent, rows, make) {
  const focused = parent.contains(document.activeElement) && document.activeElement;
  const old = [...parent.children];
  const focusedId = old.find((child) => focused && child.contains(focused))?.rowId;
  const unused = Map.groupBy(old, (child) => child.rowJson);
  const children = rows.map((row) => {
    const rowJson = JSON.stringify(row);
    return unused.get(rowJson)?.shift() ?? Object.assign(make(row), { rowJson, rowId: row.id });
  });
  for (const child of [...unused.values()].flat()) child.remove();
  children.forEach((child, index) => parent.children[index] === child || parent.insertBefore(child, parent.children[index] ?? null));
  if (!focused || focused === document.activeElement) return;
  const row = children.find(({ rowId }) => rowId === focusedId);
  const heir = [...(row?.querySelectorAll("button") ?? [])].find(({ textContent }) => textContent === focused.textContent) ?? row?.closest("li");
  (focused.isConnected ? focused : (heir ?? parent.closest(".card").querySelector("h2"))).focus({ preventScroll: true });
}

export const fillList = (id, texts) => fill($(id), texts, (text) => element("li", {}, text));

// Every answer to something that the user did comes through here. `around` is what should be seen with it.
export function reveal(answer, around = answer) {
  around.scrollIntoView({ block: "nearest" });
  answer.scrollIntoView({ block: "nearest" });
  answer.focus({ preventScroll: true });
}

// Wraps a handler so that its failure shows in the element `errorId`, or beside the `control` that the error names.
// Whatever the user does next clears every error.
export const reporting = (errorId, action) => async (event) => {
  if (event?.type === "submit") event.preventDefault();
  for (const alert of document.querySelectorAll("[role=alert]")) alert.textContent = "";
  for (const control of document.querySelectorAll("[aria-invalid]")) control.ariaInvalid = null;
  try {
    await action(event);
  } catch ({ name, message, control }) {
    if (name === "AbortError") return;
    const alert = control ? $(`${control.id}-error`) : $(errorId);
    alert.textContent = message;
    if (control) control.ariaInvalid = true;
    control?.closest("details")?.toggleAttribute("open", true);
    reveal(control ?? alert, control?.parentNode);
  }
};

// Resolves to whether the user agreed. The focus starts on the button that changes nothing. `facts` are pairs of texts.
export function confirmed({ question, facts = [], explanation, warnings = [], agreement }) {
  const choice = (value, text) => element("button", { value, className: value && "primary" }, text);
  const dialog = element(
    "dialog",
    { className: "card", ariaLabel: question },
    element("h2", {}, question),
    element("dl", {}, ...facts.flatMap(([term, text]) => [element("dt", {}, term), element("dd", {}, text)])),
    element("p", {}, explanation),
    element("ul", { className: "warning" }, ...warnings.filter(Boolean).map((text) => element("li", {}, text))),
    element("form", { method: "dialog", className: "row" }, choice("", "Leave it"), choice("yes", agreement)),
  );
  document.body.append(dialog);
  dialog.showModal();
  return new Promise((resolve) => {
    dialog.onclose = () => {
      dialog.remove();
      resolve(dialog.returnValue === "yes");
    };
  });
}
