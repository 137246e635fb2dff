// Compares two distributions over the same bins.

import { createElement, createName } from "../common/dom.js";
import { formatPercent } from "../common/format.js";
import { findMax } from "../common/numbers.js";
import { createTruncatedList, isTruncated } from "../common/truncated-list.js";
import { createBar, createChartRow } from "./bar-chart.js";
import { createLegend } from "./legend.js";
import { createScale } from "./scale.js";

const MAX_VISIBLE_BINS = 14;

/** Moves the bins that changed least to the truncated end, and otherwise keeps the order. */
function prioritizeChangedBins(bins) {
  if (!isTruncated(bins, MAX_VISIBLE_BINS)) return bins;
  const getChange = ({ before, after }) => Math.abs((after ?? 0) - (before ?? 0));
  const rankedBins = bins.toSorted((left, right) => getChange(right) - getChange(left));
  const hiddenBins = new Set(rankedBins.slice(MAX_VISIBLE_BINS));
  return bins.toSorted((left, right) => hiddenBins.has(left) - hiddenBins.has(right));
}

/** Each of `bins` has a `label`, and the fractions `before` and `after`, which may be null. */
export function createPairedBars(bins, beforeName, afterName) {
  const fractions = bins.flatMap(({ before, after }) => [before ?? 0, after ?? 0]);
  const scale = createScale(0, findMax(fractions) || 1);

  function createRow({ label, before, after }) {
    const bars = [
      before !== null && createBar(0, scale(before), "before"),
      after !== null && createBar(0, scale(after), "after"),
    ];
    const valueText = [
      before !== null &&
        createElement("span", { class: "muted" }, formatPercent(before), after !== null && " → "),
      after !== null && formatPercent(after),
    ];
    return createChartRow(createName(label), bars, valueText);
  }

  return [
    createLegend([
      [beforeName, "before"],
      [afterName, "after"],
    ]),
    createElement(
      "ul",
      { class: "chart-rows paired-bars" },
      createTruncatedList(prioritizeChangedBins(bins), MAX_VISIBLE_BINS, createRow, "li"),
    ),
  ];
}
