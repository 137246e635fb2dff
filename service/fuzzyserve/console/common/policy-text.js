// Puts the conditions of a policy into words.

import { formatClass, toPercentage } from "./format.js";

const MAX_LISTED_VALUES = 8;
const COMPARISONS = { lt: "below", lte: "at most", gt: "above", gte: "at least" };

function formatList(values) {
  const texts = values.slice(0, MAX_LISTED_VALUES).map(formatClass);
  const hiddenCount = values.length - texts.length;
  return hiddenCount ? `${texts.join(", ")} and ${hiddenCount} more` : texts.join(", ");
}

function formatOperator([operator, operand], formatOperand) {
  if (operator === "missing") return operand ? "missing" : "not missing";
  if (operator === "in") return `${operand.length > 1 ? "one of " : ""}${formatList(operand)}`;
  if (operator === "not_in") {
    return `${operand.length > 1 ? "none of" : "not"} ${formatList(operand)}`;
  }
  return `${COMPARISONS[operator]} ${formatOperand(operand)}`;
}

function formatCondition(condition, formatOperand) {
  return Object.entries(condition)
    .map((entry) => formatOperator(entry, formatOperand))
    .join(" and ");
}

/** Returns a text such as "at least 18 and below 65". */
export const formatFieldCondition = (condition) => formatCondition(condition, formatClass);

// A threshold keeps its digits, which the format of an estimate would round.
const formatThreshold = (fraction) => `${toPercentage(fraction)}%`;

export function formatProbabilityCondition(condition) {
  return formatCondition(condition, formatThreshold);
}
