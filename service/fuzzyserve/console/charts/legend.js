// The legend of a chart.

import { createElement, createName } from "../common/dom.js";

/** `entries` has [text, className] pairs. The class sets the color. */
export function createLegend(entries) {
  const items = entries.map(([text, className]) =>
    createElement("li", { class: className }, createName(text)),
  );
  return createElement("ul", { class: "chart-legend" }, items);
}
