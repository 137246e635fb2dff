// Curves over a number, in front of a histogram of its values in training.

import { createElement, createSvgElement } from "../common/dom.js";
import { formatNumber } from "../common/format.js";
import { computeSum, findMax, findMin, interpolatePoints } from "../common/numbers.js";
import { computeTicks, createScale } from "./scale.js";

const TAIL_FRACTION = 0.005; // Of the examples at each end, where outliers would compress a curve.
const MAX_HISTOGRAM_BINS = 32;
const HISTOGRAM_HEIGHT = 38;
const TICK_COUNT = 4;
const PLAIN_NUMBER_PATTERN = /^[-+\d.e]+$/;

/** Returns the indices of the positions between the tails. */
function selectVisibleIndices(supports) {
  const total = computeSum(supports);
  let cumulative = 0;
  const fractions = supports.map((support) => (cumulative += support) / total);
  const first = fractions.findIndex((fraction) => fraction >= TAIL_FRACTION);
  const last = fractions.findIndex((fraction) => fraction >= 1 - TAIL_FRACTION);
  const indices = [...supports.keys()];
  return first < last ? indices.slice(first, last + 1) : indices;
}

/** Spreads each position's support halfway to its neighbors, and sums it in equal bins. */
function createHistogram(positions, supports, low, high, binCount) {
  let cumulative = 0;
  const points = positions.map((position, index) => [
    (position + (positions[index + 1] ?? position)) / 2,
    (cumulative += supports[index]),
  ]);
  points.unshift([positions[0], 0]);
  const countBelow = (edge) => interpolatePoints(points, low + ((high - low) * edge) / binCount);
  const counts = Array.from(
    { length: binCount },
    (_, bin) => countBelow(bin + 1) - countBelow(bin),
  );
  const maxCount = findMax(counts);
  if (!(maxCount > 0)) return null;
  const outline = counts.flatMap((count, bin) => {
    const y = 100 - (HISTOGRAM_HEIGHT * count) / maxCount;
    return [`${(100 * bin) / binCount},${y}`, `${(100 * (bin + 1)) / binCount},${y}`];
  });
  return createSvgElement("polygon", { points: `0,100 ${outline.join(" ")} 100,100` });
}

/** Returns [value, text] pairs. Units and dates are known only from the text of the terms. */
function listTicks({ terms, positions }, indices) {
  const [first, last] = [indices[0], indices.at(-1)];
  if (!PLAIN_NUMBER_PATTERN.test(terms[first])) {
    return [first, last].map((index) => [positions[index], terms[index]]);
  }
  const ticks = computeTicks(positions[first], positions[last], TICK_COUNT);
  const texts = ticks.map(formatNumber);
  const areDistinct = new Set(texts).size === ticks.length;
  return ticks.map((tick, index) => [tick, areDistinct ? texts[index] : String(tick)]);
}

function createTicks(className, ticks, scale) {
  const createTick = ([value, text]) =>
    createElement("span", { style: { "--position": scale(value) } }, text);
  return createElement("div", { class: className, "aria-hidden": "true" }, ticks.map(createTick));
}

/**
 * `axis` and `series` are those of an /effects grid. The scores' axis includes `scoreRange`.
 * `formatScore` formats a score for the readout, and `formatTick` for the axis.
 */
export function createCurveChart({ axis, series, supports, scoreRange, formatScore, formatTick }) {
  const { positions, terms } = axis;
  const indices = selectVisibleIndices(supports.slice(0, positions.length));
  const [low, high] = [positions[indices[0]], positions[indices.at(-1)]];
  const visibleScores = series.flatMap(({ scores }) => indices.map((index) => scores[index]));
  const minScore = findMin([...visibleScores, ...scoreRange]);
  const maxScore = findMax([...visibleScores, ...scoreRange]);
  const scaleX = createScale(low, high);
  const scaleY = createScale(minScore, maxScore);
  const scoreTicks = computeTicks(minScore, maxScore, TICK_COUNT + 1);

  function formatPoint(index) {
    const scoreTexts = series.map(({ class: className, scores }) =>
      series.length > 1 ? `${className} ${formatScore(scores[index])}` : formatScore(scores[index]),
    );
    return `${terms[index]}: ${scoreTexts.join(", ")}`;
  }

  function createCurve({ scores }, seriesIndex) {
    const points = indices.map(
      (index) => `${scaleX(positions[index])},${100 - scaleY(scores[index])}`,
    );
    return createSvgElement("polyline", {
      points: points.join(" "),
      class: `series-${seriesIndex}`,
    });
  }

  function createGridLine(score) {
    const y = 100 - scaleY(score);
    return createSvgElement("line", { x1: 0, x2: 100, y1: y, y2: y, class: score === 0 && "zero" });
  }

  function showNearestPoint(event) {
    const bounds = svg.getBoundingClientRect();
    const value = low + ((high - low) * (event.clientX - bounds.left)) / bounds.width;
    const getDistance = (index) => Math.abs(positions[index] - value);
    const nearest = indices.reduce((best, index) =>
      getDistance(index) < getDistance(best) ? index : best,
    );
    readout.textContent = formatPoint(nearest);
  }

  const sampleStep = Math.ceil(indices.length / 6);
  const samples = indices.filter(
    (index, rank) => rank % sampleStep === 0 || index === indices.at(-1),
  );
  const missingText = terms.length > positions.length ? formatPoint(positions.length) : "";
  const readout = createElement("p", { class: "readout" }, missingText);
  const svg = createSvgElement(
    "svg",
    {
      viewBox: "0 0 100 100",
      preserveAspectRatio: "none",
      role: "img",
      "aria-label": `By ${axis.name}. ${samples.map(formatPoint).join("; ")}`,
      pointermove: showNearestPoint,
      pointerleave: () => (readout.textContent = missingText),
    },
    createHistogram(positions, supports, low, high, Math.min(indices.length, MAX_HISTOGRAM_BINS)),
    scoreTicks.map(createGridLine),
    series.map(createCurve),
  );
  return createElement(
    "div",
    { class: "curve-chart" },
    createTicks(
      "y-ticks",
      scoreTicks.map((score) => [score, formatTick(score)]),
      scaleY,
    ),
    svg,
    createTicks("x-ticks", listTicks(axis, indices), scaleX),
    readout,
  );
}
