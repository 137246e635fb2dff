// The reasons of an answer, with a warning where they explain its class and not its decision.

import { createBarChart } from "../charts/bar-chart.js";
import {
  createCallout,
  createElement,
  createHint,
  createName,
  createSection,
} from "../common/dom.js";
import { formatCount, formatNumber } from "../common/format.js";
import { describeAdditiveReasons } from "./additive-reasons.js";
import { findClassName, getPredictedName, rankClasses } from "./classes.js";
import { IMPUTED_HEADING } from "./details.js";
import { DEFAULT_RULE_NAME } from "./policy-basis.js";

const MAX_VISIBLE_REASONS = 5;
const METHOD_TEXTS = {
  rules: "One rule gives the answer: the one with the highest weight times matching.",
  complex: "The answer is a sum: every rule adds to its class, and the largest sum wins.",
};

function describeRankedReasons(prediction) {
  const className = getPredictedName(prediction);
  const bars = prediction.reasons.map(({ text, contribution }) => ({
    label: text,
    value: contribution,
    valueText: formatNumber(Number(contribution.toFixed(2))),
  }));
  const help =
    "A longer bar sets the example further apart from other classes. They rank the reasons, and " +
    "do not add up.";
  return {
    heading: ["Why the class is ", createName(className)],
    content: [
      createElement(
        "div",
        { class: "ranked-reasons" },
        createBarChart(bars, { maxValue: 1, maxBars: MAX_VISIBLE_REASONS }),
      ),
      createHint(help),
    ],
    classNames: [className],
  };
}

/** Returns why reasons about `classNames` do not explain the decision, or null if they do. */
function describeMismatch(prediction, basis, classNames) {
  const { decided_by: ruleName } = prediction;
  if (!ruleName) return null;
  if (!basis) return "These reasons explain the model's class. The policy made the decision.";
  if (!basis.classes.length) {
    const isClassDecision =
      ruleName === DEFAULT_RULE_NAME && prediction.decision === prediction.class;
    return isClassDecision
      ? null
      : "These reasons did not decide: the policy did, without the model.";
  }
  const otherClass = basis.classes.find(
    ({ name }) => !classNames.includes(findClassName(prediction, name)),
  );
  if (!otherClass || ruleName === DEFAULT_RULE_NAME) return null;
  return [
    "These reasons do not explain the decision, which rests on the probability of ",
    createName(otherClass.name),
    ".",
  ];
}

function createImputationHint({ reasons, imputed }) {
  const isInReasons = (name) => reasons.some(({ text }) => text.includes(`${name} is missing`));
  const name = imputed?.find(isInReasons);
  if (name === undefined) return null;
  return createHint(
    "A reason such as “",
    createName(name),
    ` is missing” is the effect of a substitute value: see “${IMPUTED_HEADING}” below.`,
  );
}

function createVoteSection(prediction) {
  const { neighbours: voterCount, text } = prediction.neighbourhood;
  const bars = rankClasses(prediction)
    .filter(([, fraction]) => fraction > 0)
    .map(([label, fraction]) => ({
      label,
      value: fraction,
      valueText: formatCount(Number((fraction * voterCount).toFixed(1)), "vote"),
    }));
  return createSection(
    "The answer is a vote",
    createElement("p", {}, `The most similar training records vote: ${text}.`),
    voterCount > 0 &&
      createElement("div", { class: "votes" }, createBarChart(bars, { maxValue: 1 })),
  );
}

export function createReasonSections(prediction, basis, kind) {
  const sections = [kind === "hamming" && createVoteSection(prediction)];
  const hasReasons = kind === "additive" ? "baseline" in prediction : prediction.reasons?.length;
  if (prediction.class === null || !hasReasons) return sections;
  const { heading, content, classNames } =
    kind === "additive"
      ? describeAdditiveReasons(prediction, basis)
      : describeRankedReasons(prediction);
  const mismatch = describeMismatch(prediction, basis, classNames);
  const methodText = (prediction.covered || kind === "complex") && METHOD_TEXTS[kind];
  return [
    ...sections,
    createSection(
      heading,
      mismatch && createCallout("warning", mismatch),
      methodText && createElement("p", {}, methodText),
      content,
      createImputationHint(prediction),
    ),
  ];
}
