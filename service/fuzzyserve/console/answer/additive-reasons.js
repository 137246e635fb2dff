// The reasons of an additive model, as a chart from its baseline to its result.
//
// The service signs them for the predicted class. A policy can decide on another class's
// probability, such as a 45% risk of default, and then the chart is turned toward that class.

import { createWaterfall } from "../charts/waterfall.js";
import { createButton, createElement, createHint, createName, setChildren } from "../common/dom.js";
import { formatPercent, formatSigned } from "../common/format.js";
import { computeSum } from "../common/numbers.js";
import { findClassName, getPredictedName, rankClasses } from "./classes.js";

const INITIAL_REASON_COUNT = 5;
const EXPANSION_REASON_COUNT = 15;
const MIN_LEADING_REASONS = 2;

const toProbability = (logOdds) => 1 / (1 + Math.exp(-logOdds));
const toLogOdds = (probability) => Math.log(probability / (1 - probability));

/** Returns the chart's two classes, the policy's test of the first, and the leading direction. */
function orientChart(prediction, basis) {
  const predictedName = getPredictedName(prediction);
  const runnerUpName = rankClasses(prediction).find(([name]) => name !== predictedName)?.[0];
  const findTest = (name) =>
    basis?.classes.find((item) => findClassName(prediction, item.name) === name);
  const isTurned = Boolean(findTest(runnerUpName)) && !findTest(predictedName);
  const names = [predictedName, runnerUpName ?? "any other class"];
  const [highName, lowName] = isTurned ? names.toReversed() : names;
  const test = findTest(highName);
  const sign = isTurned ? -1 : 1;
  const hasLowerBound = test?.operators.some((operator) => operator.startsWith("g"));
  const leadingSign = test?.operators.length ? (hasLowerBound ? 1 : -1) : sign;
  return { highName, lowName, test, sign, leadingSign };
}

/** Returns the `count` largest steps and the largest that lead, with those that lead first. */
function selectSteps(steps, count, leadingSign) {
  const bySize = steps.toSorted((left, right) => Math.abs(right.value) - Math.abs(left.value));
  const isLeading = (step) => step.value * leadingSign > 0;
  const leadingSteps = bySize.filter(isLeading).slice(0, MIN_LEADING_REASONS);
  const selected = bySize.filter((step, rank) => rank < count || leadingSteps.includes(step));
  return [...selected.filter(isLeading), ...selected.filter((step) => !isLeading(step))];
}

function getGuide(test, isBinary) {
  const { gte, gt, lte, lt } = test?.condition ?? {};
  const threshold = gte ?? gt ?? lte ?? lt;
  if (isBinary && threshold > 0 && threshold < 1) {
    return {
      value: toLogOdds(threshold),
      label: `the policy's threshold, ${formatPercent(threshold)}`,
    };
  }
  return { value: 0, label: "where both are equally likely" };
}

/** Returns the section's heading and content. */
export function describeAdditiveReasons(prediction, basis) {
  const { highName, lowName, test, sign, leadingSign } = orientChart(prediction, basis);
  const isBinary = Object.keys(prediction.probabilities).length === 2;
  const steps = prediction.reasons.map(({ text, contribution }) => ({
    label: createName(text),
    value: sign * contribution,
    className: "reason",
  }));
  const sumSteps = (items) => computeSum(items.map(({ value }) => value));
  const baseline = sign * prediction.baseline;
  const total = baseline + sumSteps(steps) + sign * prediction.remainder;
  const formatTotal = (value) =>
    isBinary ? formatPercent(toProbability(value)) : formatSigned(value);
  const probabilityText = formatPercent(prediction.probabilities[highName]);
  const guide = getGuide(test, isBinary);
  const container = createElement("div");

  function renderChart(reasonCount) {
    const selected = selectSteps(steps, reasonCount, leadingSign);
    const expand = () => renderChart(reasonCount + EXPANSION_REASON_COUNT);
    const otherLabel = [
      "All other rules ",
      selected.length < steps.length &&
        createButton("show more", expand, { class: "show-more", "data-key": "more-reasons" }),
    ];
    const otherValue = total - baseline - sumSteps(selected);
    const otherSteps =
      Math.abs(otherValue) > 1e-9 ? [{ label: otherLabel, value: otherValue }] : [];
    const chart = createWaterfall({
      baseline: { label: "Baseline", value: baseline, valueText: formatTotal(baseline) },
      steps: [...selected, ...otherSteps],
      result: { label: "Result", valueText: isBinary ? probabilityText : formatSigned(total) },
      guideValue: guide.value,
      lowName,
      highName,
    });
    setChildren(container, chart);
  }

  renderChart(INITIAL_REASON_COUNT);
  const heading = isBinary
    ? ["Why the probability of ", createName(highName), ` is ${probabilityText}`]
    : ["How ", createName(highName), " compares with ", createName(lowName)];
  const help = "Each reason adds log-odds to the baseline, the answer before any rule fires.";
  return {
    heading,
    content: [container, createHint(help, ` The dashed line is ${guide.label}.`)],
    classNames: [highName, lowName],
  };
}
