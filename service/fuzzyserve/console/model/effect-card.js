// The card of one grid from /effects: a curve, bars or a heat map.

import { createBarChart } from "../charts/bar-chart.js";
import { createCurveChart } from "../charts/curve-chart.js";
import { createHeatMap } from "../charts/heat-map.js";
import { createLegend } from "../charts/legend.js";
import { createElement, createHint, createName, setChildren, setOptions } from "../common/dom.js";
import { formatNumber, formatPercent, formatSigned } from "../common/format.js";
import { findMax } from "../common/numbers.js";

const MAX_BARS = 12;
const MEASURES = {
  log_odds: { formatScore: formatSigned, formatTick: formatNumber, scoreRange: [0] },
  probability: { formatScore: formatPercent, formatTick: formatPercent, scoreRange: [0, 1] },
};

function createCurves({ axes, series, supports }, measure) {
  return [
    createLegend(series.map((item, index) => [item.class, `series-${index}`])),
    createCurveChart({ axis: axes[0], series, supports, ...MEASURES[measure] }),
  ];
}

function createBars({ axes, series, supports }, measure) {
  const [{ class: className, scores }] = series;
  const isSigned = measure === "log_odds";
  const hasSupports = supports.some(Boolean);
  const bars = axes[0].terms.map((term, index) => ({
    label: term,
    detail: hasSupports && `(${formatNumber(supports[index])})`,
    value: scores[index],
    valueText: MEASURES[measure].formatScore(scores[index]),
  }));
  return [
    createLegend(
      isSigned
        ? [
            [`toward ${className}`, "positive"],
            ["away", "negative"],
          ]
        : [[className, "series-0"]],
    ),
    createBarChart(bars, { maxBars: MAX_BARS, isSigned, maxValue: isSigned ? 0 : 1 }),
  ];
}

/** Orders the axes as [slice,] row, column. Categories need the room that row labels have. */
function orderAxes(axes) {
  const strides = axes.map((_, index) =>
    axes.slice(index + 1).reduce((product, { terms }) => product * terms.length, 1),
  );
  return axes
    .map((axis, index) => ({ ...axis, stride: strides[index] }))
    .sort((left, right) => left.positions.length - right.positions.length);
}

function createHeatMaps({ axes, series, supports }, measure) {
  const [{ class: className, scores }] = series;
  const { formatScore } = MEASURES[measure];
  const orderedAxes = orderAxes(axes);
  const [rowAxis, columnAxis] = orderedAxes.slice(-2);
  const sliceAxis = axes.length > 2 && orderedAxes[0];
  const hasData = (index) => measure === "probability" || supports[index] > 0;
  const limit =
    measure === "probability"
      ? 1
      : findMax(scores.filter((_, index) => hasData(index)).map(Math.abs));
  const container = createElement("div");

  function renderSlice(offset) {
    function getCell(rowIndex, columnIndex) {
      const index = offset + rowIndex * rowAxis.stride + columnIndex * columnAxis.stride;
      if (!hasData(index)) return { text: "no examples", intensity: null };
      return { text: formatScore(scores[index]), intensity: scores[index] / (limit || 1) };
    }
    setChildren(container, createHeatMap(rowAxis, columnAxis, getCell));
  }

  function createSliceSelector() {
    const select = createElement("select", { input: () => renderSlice(Number(select.value)) });
    const options = sliceAxis.terms.map((term, index) => [String(index * sliceAxis.stride), term]);
    setOptions(select, options, "0");
    return createElement("label", { class: "choice" }, createName(sliceAxis.name), select);
  }

  renderSlice(0);
  const legendEntries =
    measure === "probability"
      ? [[`${className}, from 0% (blank) to 100%`, "positive"]]
      : [
          [`toward ${className}, up to ${formatScore(limit)}`, "positive"],
          ["away", "negative"],
        ];
  return [createLegend(legendEntries), sliceAxis && createSliceSelector(), container];
}

function createChart(grid, measure) {
  if (grid.axes.length > 1) return createHeatMaps(grid, measure);
  return grid.axes[0].positions.length > 1
    ? createCurves(grid, measure)
    : createBars(grid, measure);
}

export function createEffectCard(grid, measure) {
  const title = grid.features.join(" × ");
  const isSparse = grid.features.length > grid.axes.length;
  const truncationText = isSparse
    ? "Only the strongest combinations are shown."
    : "Less frequent categories are left out.";
  return createElement(
    "figure",
    { class: "card effect-card", "aria-label": title },
    createElement("h3", {}, createName(title)),
    createChart(grid, measure),
    grid.truncated && createHint(truncationText),
  );
}
