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
export const fillList = (id, texts) => $(id).replaceChildren(...texts.map((text) => element("li", {}, text)));
export const when = (time) => new Date(time).toLocaleString(undefined, { dateStyle: "medium", timeStyle: "short" });
export const counted = (count, noun) => `${count} ${noun}${count === 1 ? "" : "s"}`;

// Wraps a handler so that its failure shows in the element `errorId`. Whatever the user does next clears every error.
export const reporting = (errorId, action) => async (event) => {
  if (event?.type === "submit") event.preventDefault();
  for (const alert of event ? document.querySelectorAll("[role=alert]") : [$(errorId)]) alert.textContent = "";
  try {
    await action(event);
  } catch (error) {
    if (error.name !== "AbortError") $(errorId).textContent = error.message;
  }
};

// Resolves to whether the user agreed. The focus starts on the button that changes nothing.
export function confirmed(question, explanation, agreement, warnings = []) {
  const choice = (value, text) => element("button", { value, className: value && "primary" }, text);
  const dialog = element(
    "dialog",
    { className: "card", ariaLabel: question },
    element("h2", {}, question),
    element("p", {}, explanation),
    element("ul", { className: "warning" }, ...warnings.map((text) => element("li", {}, text))),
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
