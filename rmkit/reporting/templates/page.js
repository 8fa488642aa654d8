"use strict";
// A text that is much taller than FOLDED_LINES is folded behind a button. Without scripts, and in print, it is whole.
const FOLDED_LINES = 14;

function foldLongTexts(root) {
  const lineHeight = parseFloat(getComputedStyle(document.body).lineHeight);
  const texts = [...root.querySelectorAll(".text:not(.whole, .foldable)")];
  for (const text of texts.filter((text) => text.scrollHeight > 1.5 * FOLDED_LINES * lineHeight)) {
    const button = Object.assign(document.createElement("button"), { type: "button", className: "unfold" });
    const toggle = () => {
      const isFolded = text.classList.toggle("folded");
      button.textContent = isFolded ? "Show all" : "Show less";
      button.ariaExpanded = !isFolded;
    };
    text.classList.add("foldable");
    text.style.setProperty("--folded-height", `${FOLDED_LINES * lineHeight}px`);
    button.addEventListener("click", toggle);
    const holder = document.createElement("div");
    text.replaceWith(holder);
    holder.append(text, button);
    toggle();
  }
}

// No column may lie off the screen. The nightly's grid scrolls instead, since its newest night comes first.
function stackWideTables(root) {
  for (const table of root.querySelectorAll(".scroll > table:not(.grid)")) {
    table.classList.remove("stacked");
    if (table.parentElement.scrollWidth <= table.parentElement.clientWidth) continue;
    table.classList.add("stacked");
    const [first, ...rows] = table.rows;
    if (first.querySelector("td")) continue; // it has no headings
    first.classList.add("headings");
    for (const cell of rows.flatMap((row) => [...row.cells])) {
      const heading = first.cells[cell.cellIndex].textContent;
      if (heading) cell.dataset.heading = heading;
    }
  }
}

function fit(root) {
  foldLongTexts(root);
  stackWideTables(root);
}

let openedForPrint = [];
addEventListener("DOMContentLoaded", () => fit(document));
addEventListener("toggle", (event) => fit(event.target), true);
addEventListener("resize", () => stackWideTables(document));
addEventListener("beforeprint", () => {
  openedForPrint = [...document.querySelectorAll("details:not([open])")];
  for (const part of openedForPrint) part.open = true;
});
addEventListener("afterprint", () => {
  for (const part of openedForPrint) part.open = false;
});
