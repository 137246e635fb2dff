// A chart that adds contributions to a baseline, one row at a time, up to the result.

import { createElement, createName } from "../common/dom.js";
import { formatSigned } from "../common/format.js";
import { findMax, findMin } from "../common/numbers.js";
import { createBar, createChartRow } from "./bar-chart.js";
import { createScale } from "./scale.js";

const MARGIN_FRACTION = 0.04;

function createMark(className, position) {
  return createElement("span", { class: className, style: { "--start": `${position}%` } });
}

/**
 * `baseline` and `result` have a `label` and a `valueText`, and `baseline` also its `value`.
 * Each of `steps` has a `label` and a `value`. A dashed line is drawn at `guideValue`.
 */
export function createWaterfall({ baseline, steps, result, guideValue, lowName, highName }) {
  const totals = [baseline.value];
  for (const { value } of steps) totals.push(totals.at(-1) + value);
  const low = findMin([...totals, guideValue]);
  const high = findMax([...totals, guideValue]);
  const margin = (high - low) * MARGIN_FRACTION;
  const scale = createScale(low - margin, high + margin);
  const guidePosition = scale(guideValue);

  function createTotalRow({ label, valueText }, total, connectorSide) {
    const marks = [
      createMark("guide", guidePosition),
      createMark(`connector ${connectorSide}`, scale(total)),
      createMark("dot", scale(total)),
    ];
    return createChartRow(label, marks, valueText, "total");
  }

  function createStepRow({ label, value, className }, index) {
    const [start, end] = [scale(totals[index]), scale(totals[index + 1])];
    const marks = [
      createMark("guide", guidePosition),
      createMark("connector above", start),
      createMark("connector below", end),
      createBar(start, end, value < 0 ? "negative" : "positive"),
    ];
    return createChartRow(label, marks, formatSigned(value), className);
  }

  return createElement(
    "div",
    { class: "waterfall" },
    createElement(
      "p",
      { class: "directions" },
      createElement("span", { class: "negative" }, "− toward ", createName(lowName)),
      " ",
      createElement("span", { class: "positive" }, "+ toward ", createName(highName)),
    ),
    createElement(
      "ol",
      { class: "chart-rows" },
      createTotalRow(baseline, totals[0], "below"),
      steps.map(createStepRow),
      createTotalRow(result, totals.at(-1), "above"),
    ),
  );
}
