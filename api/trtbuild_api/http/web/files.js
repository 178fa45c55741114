// Choosing files: zones to drop one on, and buttons that clear a choice.

import { $, button, reporting } from "./dom.js";

export function setUpFileInputs() {
  document.querySelectorAll("[data-drop]").forEach(takeDrops);
  document.querySelectorAll("[data-clear]").forEach(addClearButton);
  // A file that misses its zone would otherwise be opened or downloaded by the browser.
  document.ondragover = document.ondrop = (event) => {
    if (event.dataTransfer.types.includes("Files") && event.target.type !== "file") event.preventDefault();
  };
}

function takeDrops(zone) {
  zone.ondragover = (event) => {
    event.preventDefault();
    zone.classList.add("over");
  };
  zone.ondragleave = () => zone.classList.remove("over");
  zone.ondrop = reporting(zone.dataset.error, (event) => {
    event.preventDefault();
    zone.classList.remove("over");
    const { files } = event.dataTransfer;
    if (files.length > 1) throw new Error(`You dropped ${files.length} files. Drop one at a time here.`);
    if (!files.length) return; // dragged text must not clear the chosen file
    Object.assign($(zone.dataset.drop), { files }).dispatchEvent(new Event("change"));
  });
}

function addClearButton(input) {
  const clear = button(input.dataset.clear, () => {
    input.value = "";
    input.focus();
    clear.hidden = true;
  });
  Object.assign(clear, { hidden: !input.files.length, className: "clear" });
  input.onchange = () => (clear.hidden = !input.files.length);
  input.closest("label").after(clear);
}
