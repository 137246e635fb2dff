// Horizontal bars, each with a label and its value as text.

import { createElement, createName } from "../common/dom.js";
import { findMax, findMin } from "../common/numbers.js";
import { createTruncatedList } from "../common/truncated-list.js";
import { createScale } from "./scale.js";

/** Returns a bar between two percentages of its track. */
export function createBar(start, end, className) {
  const style = { "--start": `${Math.min(start, end)}%`, "--size": `${Math.abs(end - start)}%` };
  return createElement("span", { class: `bar ${className}`, style });
}

/** Returns a list item of a chart. The `marks` in its track repeat `valueText`. */
export function createChartRow(label, marks, valueText, className) {
  return createElement(
    "li",
    { class: className },
    createElement("span", { class: "row-label" }, label),
    " ",
    createElement("span", { class: "track", "aria-hidden": "true" }, marks),
    createElement("span", { class: "row-value" }, valueText),
  );
}

/** Each of `bars` has a `label`, a `value`, its `valueText` and optionally a `detail`. */
export function createBarChart(bars, { maxValue = 0, maxBars = 8, isSigned = false } = {}) {
  const values = bars.map(({ value }) => value);
  const scale = createScale(
    Math.min(0, findMin(values)),
    Math.max(maxValue, findMax(values), 1e-12),
  );

  function createRow({ label, detail, value, valueText }) {
    const className = isSigned ? (value < 0 ? "negative" : "positive") : "";
    const labelNodes = [createName(label), detail && [" ", createElement("small", {}, detail)]];
    return createChartRow(labelNodes, createBar(scale(0), scale(value), className), valueText);
  }

  const className = `chart-rows ${isSigned ? "signed" : "bar-chart"}`;
  const list = createTruncatedList(bars, maxBars, createRow, "li");
  return createElement("ul", { class: className, style: { "--zero": `${scale(0)}%` } }, list);
}
