// The head of an answer: the decision with what decided it, or else the class.

import { createBadge, createElement, createHint, createName } from "../common/dom.js";
import { formatClass, formatPercent } from "../common/format.js";
import { getDefinition } from "../common/glossary.js";
import { formatFieldCondition, formatProbabilityCondition } from "../common/policy-text.js";
import { findClassName, getPredictedName, inferModelKind } from "./classes.js";
import { DEFAULT_RULE_NAME } from "./policy-basis.js";

const createStrongName = (text) => createElement("strong", {}, createName(text));

function joinClauses(clauses) {
  return clauses.map((clause, index) => [index > 0 && " and ", clause]);
}

function describeField({ name, condition }) {
  if (!condition) return ["of the value of ", createName(name)];
  return [createName(name), " is ", createName(formatFieldCondition(condition))];
}

function describeProbability(prediction, { name, condition }) {
  const probability = prediction.probabilities[findClassName(prediction, name)] ?? 0;
  return [
    "the probability of ",
    createName(name),
    " is ",
    createElement("strong", {}, formatPercent(probability)),
    condition && `, which is ${formatProbabilityCondition(condition)}`,
  ];
}

function describeDecision(prediction, basis) {
  const probabilityClauses = basis?.classes.map((item) => describeProbability(prediction, item));
  if (prediction.decided_by === DEFAULT_RULE_NAME) {
    return [
      "No rule of the policy matches",
      probabilityClauses?.length > 0 && ["; ", joinClauses(probabilityClauses)],
      ".",
    ];
  }
  const clauses = basis ? [...basis.fields.map(describeField), ...probabilityClauses] : [];
  return [
    "The policy's rule ",
    createStrongName(prediction.decided_by),
    " decided",
    clauses.length > 0 && [", because ", joinClauses(clauses)],
    ".",
  ];
}

function createHeadline(caption, text, ...badges) {
  return createElement(
    "div",
    { class: "headline" },
    createElement("h2", { class: "eyebrow" }, caption),
    createElement("p", { class: "outcome" }, createName(text), " ", badges),
  );
}

/** `basis` is from `fetchPolicyBasis`. */
export function createSummary(prediction, basis) {
  const className = getPredictedName(prediction);
  const confidence = formatPercent(prediction.confidence);
  const coverageBadge = !prediction.covered && createBadge("not covered", "warning");
  const coverageHint =
    !prediction.covered &&
    createHint("Not covered: ", getDefinition(inferModelKind(prediction), "uncovered"), ".");
  if (!prediction.decided_by) {
    const confidenceText =
      className !== null && createElement("small", {}, `${confidence} confident`);
    return [
      createHeadline("Class", className ?? "No class", confidenceText, " ", coverageBadge),
      coverageHint,
    ];
  }
  const decision = prediction.decision === null ? "No decision" : formatClass(prediction.decision);
  return [
    createHeadline("Decision", decision, coverageBadge),
    createElement("p", { class: "decision-basis" }, describeDecision(prediction, basis)),
    className !== null &&
      createHint("The model's most likely class is ", createName(className), `, at ${confidence}.`),
    coverageHint,
  ];
}
