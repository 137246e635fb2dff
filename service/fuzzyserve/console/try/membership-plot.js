// Widget for a continuous feature: its membership curves, the rule's condition and the value.

import { createElement, createSvgElement, setChildren } from "../common/dom.js";
import { roundToRange } from "../common/format.js";
import { interpolatePoints } from "../common/numbers.js";

const VIEWBOX_WIDTH = 1000;
const MARGIN_FRACTION = 0.05;
const DENSE_CURVE_THRESHOLD = 7;
const MAX_DENSE_LEGEND_ENTRIES = 3;
const MIN_ACTIVE_DEGREE = 0.005; // Smaller degrees would be displayed as 0.00.
const KEYBOARD_STEP_COUNT = 50;
const FIRST_HUE = 265;
const HUE_RANGE = 235;
const NUMBERED_LABEL_PATTERN = /^level \d+ of \d+$/;
const NUMERIC_LABEL_PATTERN = /^-?\d[\d.e+-]*$/;

/** Covers `curves` and the typical value, and leaves out most of a long tail without labels. */
function computeAxisRange({ low, high, typical }, curves) {
  if (!curves.length) return [low, high];
  const endpoints = curves.flatMap(({ points }) => [points[0][0], points.at(-1)[0]]);
  const minValue = Math.min(...endpoints, typical ?? Infinity);
  const maxValue = Math.max(...endpoints, typical ?? -Infinity);
  const width = maxValue - minValue;
  const maxPadding = width > (high - low) * 1e-6 ? width / 2 : Infinity;
  return [
    Math.min(minValue, Math.max(low, minValue - maxPadding)),
    Math.max(maxValue, Math.min(high, maxValue + maxPadding)),
  ];
}

/** Words a label that has only a number by its peak. An outer one covers every value beyond. */
function formatLabel({ name, points }, { low, high }) {
  const isNumbered = NUMBERED_LABEL_PATTERN.test(name);
  if (!isNumbered && !NUMERIC_LABEL_PATTERN.test(name)) return name;
  const peak = points.reduce((best, point) => (point[1] > best[1] ? point : best));
  const text = `about ${isNumbered ? roundToRange(peak[0], (high - low) / 10) : name}`;
  if (peak === points[0] && peak[0] > low) return `${text} or less`;
  return peak === points.at(-1) && peak[0] < high ? `${text} or more` : text;
}

function getLegendEntries(curves, value) {
  const entries = curves.map(({ points }, index) => {
    const degree = typeof value === "number" ? interpolatePoints(points, value) : 0;
    const distance = Math.abs(points[0][0] - value);
    return { index, degree, distance, isActive: degree >= MIN_ACTIVE_DEGREE };
  });
  if (curves.length <= DENSE_CURVE_THRESHOLD) return entries;
  return entries
    .filter((entry) => entry.isActive)
    .sort((left, right) => right.degree - left.degree || left.distance - right.distance)
    .slice(0, MAX_DENSE_LEGEND_ENTRIES);
}

function createPlotForRange(feature, curves, [low, high], onSelect) {
  const midpoint = (low + high) / 2;
  const rangeWidth = high - low || Math.abs(low) || 1;
  const domainStart = midpoint - rangeWidth * (0.5 + MARGIN_FRACTION);
  const domainWidth = rangeWidth * (1 + 2 * MARGIN_FRACTION);

  const conditionArea = createSvgElement("polygon");
  const polylines = curves.map(createPolyline);
  const svg = createSvgElement(
    "svg",
    {
      viewBox: `0 0 ${VIEWBOX_WIDTH} 1`,
      preserveAspectRatio: "none",
      "aria-hidden": "true",
      class: curves.length > DENSE_CURVE_THRESHOLD && "dense",
    },
    conditionArea,
    polylines,
  );
  const marker = createElement("span", { class: "marker" });
  const plotAttributes = { class: "plot", click: selectValueAtPointer, pointermove: handleDrag };
  const plot = createElement("div", plotAttributes, svg, marker);
  const tickValues = high > low ? [low, midpoint, high] : [midpoint];
  const axis = createElement(
    "div",
    { class: "axis", "aria-hidden": "true" },
    tickValues.map(createTick),
  );
  const legend = createElement("ul", { class: "legend", "aria-label": "Degrees of the labels" });

  function scaleX(value) {
    const fraction = (value - domainStart) / domainWidth;
    return Math.max(0, Math.min(1, fraction)) * VIEWBOX_WIDTH;
  }

  // Zero-degree tails are omitted by default, because they would overlap on the axis.
  function formatPoints(points, { includeZeroTails = false } = {}) {
    const firstDegree = points[0][1];
    const lastDegree = points.at(-1)[1];
    const leftTail = firstDegree || includeZeroTails ? [[-Infinity, firstDegree]] : [];
    const rightTail = lastDegree || includeZeroTails ? [[Infinity, lastDegree]] : [];
    return [...leftTail, ...points, ...rightTail]
      .map(([x, y]) => `${scaleX(x)},${1 - y}`)
      .join(" ");
  }

  function getHueStyle(curveIndex) {
    return { "--hue": FIRST_HUE - (HUE_RANGE * curveIndex) / Math.max(1, curves.length - 1) };
  }

  function createPolyline({ name, points }, index) {
    const attributes = { points: formatPoints(points), style: getHueStyle(index) };
    return createSvgElement("polyline", attributes, createSvgElement("title", {}, name));
  }

  function createTick(value) {
    return createElement("span", {}, String(high > low ? roundToRange(value, rangeWidth) : value));
  }

  function createLegendItem({ index, degree, isActive }) {
    return createElement(
      "li",
      { style: getHueStyle(index), class: isActive && "active" },
      createElement("bdi", {}, formatLabel(curves[index], feature)),
      isActive && [" ", createElement("b", {}, degree.toFixed(2))],
    );
  }

  function selectValueAtPointer(event) {
    const bounds = svg.getBoundingClientRect();
    const value = domainStart + (domainWidth * (event.clientX - bounds.left)) / bounds.width;
    onSelect(roundToRange(value, rangeWidth));
  }

  function handleDrag(event) {
    if (event.pointerType === "mouse" && event.buttons === 1) selectValueAtPointer(event);
  }

  function getOverflowIndicator(value) {
    if (value < domainStart) return "‹";
    return value > domainStart + domainWidth ? "›" : "";
  }

  function renderValue(value) {
    const isNumber = typeof value === "number";
    marker.hidden = !isNumber;
    marker.style.left = `${(100 * scaleX(isNumber ? value : low)) / VIEWBOX_WIDTH}%`;
    marker.dataset.overflow = getOverflowIndicator(value);

    const entries = getLegendEntries(curves, value);
    const activeEntries = entries.filter((entry) => entry.isActive);
    const activeIndices = new Set(activeEntries.map((entry) => entry.index));
    for (const [index, polyline] of polylines.entries()) {
      polyline.classList.toggle("active", activeIndices.has(index));
    }
    setChildren(legend, entries.map(createLegendItem));
  }

  function renderCondition(points) {
    const outline = points?.length
      ? `0,1 ${formatPoints(points, { includeZeroTails: true })} ${VIEWBOX_WIDTH},1`
      : "";
    conditionArea.setAttribute("points", outline);
  }

  function stepValue(value, direction) {
    const startValue = typeof value === "number" ? value : low;
    return roundToRange(startValue + (direction * rangeWidth) / KEYBOARD_STEP_COUNT, rangeWidth);
  }

  const isOffAxis = (value) => getOverflowIndicator(value) !== "";
  return { nodes: [plot, axis, legend], isOffAxis, renderValue, renderCondition, stepValue };
}

/** `onSelect` is called with the feature value at the pointer position. */
export function createMembershipPlot(feature, curves, onSelect) {
  const node = createElement("div", { class: "membership-plot" });
  const defaultRange = computeAxisRange(feature, curves);
  const defaultPlot = createPlotForRange(feature, curves, defaultRange, onSelect);
  let plot;

  /** Extends the axis to a value in the tail. Beyond the training range, the marker points out. */
  function renderValue(value) {
    const isInTail = typeof value === "number" && defaultPlot.isOffAxis(value);
    const tailValue = Math.max(feature.low, Math.min(feature.high, value));
    const range = [Math.min(defaultRange[0], tailValue), Math.max(defaultRange[1], tailValue)];
    const previousPlot = plot;
    plot = isInTail ? createPlotForRange(feature, curves, range, onSelect) : defaultPlot;
    if (plot !== previousPlot) setChildren(node, plot.nodes);
    plot.renderValue(value);
  }

  return {
    node,
    renderValue,
    renderCondition: (points) => plot.renderCondition(points),
    stepValue: (value, direction) => plot.stepValue(value, direction),
  };
}
