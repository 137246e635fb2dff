// The details of an answer: its probabilities, its rule or neighbors, and unusual values.

import { createBarChart } from "../charts/bar-chart.js";
import {
  createBadge,
  createDescriptionList,
  createElement,
  createHint,
  createName,
  createSection,
} from "../common/dom.js";
import { formatInteger, formatNumber, formatPercent } from "../common/format.js";
import { getDefinition } from "../common/glossary.js";
import { createRuleText } from "../common/rule-text.js";
import { createTruncatedList } from "../common/truncated-list.js";
import { getPredictedName, rankClasses } from "./classes.js";

export const IMPUTED_HEADING = "Missing, so imputed";

const MAX_VISIBLE_ITEMS = 8;
const MAX_VISIBLE_CLASSES = 4;
const RULE_STAT_KEYS = ["weight", "matching", "support", "phase"];

function createTagSection(heading, tags, variant = "") {
  if (!tags?.length) return null;
  const tagNodes = createTruncatedList(tags, MAX_VISIBLE_ITEMS, createName);
  return createSection(heading, createElement("div", { class: `tag-list ${variant}` }, tagNodes));
}

function getRuleHeading(prediction, kind) {
  // In a sum over rules, no single rule decides.
  if (kind !== "rules") return ["Strongest rule for ", createName(getPredictedName(prediction))];
  return prediction.covered ? "Winning rule" : "Nearest rule";
}

function createRuleSections(prediction, kind) {
  const { rule } = prediction;
  const getTerm = (key) => (kind === "additive" && key === "weight" ? "answerWeight" : key);
  const stats = RULE_STAT_KEYS.filter((key) => key in rule).map((key) => [
    key,
    [
      createElement("b", {}, formatNumber(rule[key])),
      " ",
      createElement("span", {}, getDefinition(kind, getTerm(key))),
    ],
  ]);
  const withheldText =
    "Fewer than five examples stand behind this rule, so its numbers need a token.";
  return [
    createSection(
      getRuleHeading(prediction, kind),
      createRuleText(rule.text, getPredictedName(prediction), MAX_VISIBLE_ITEMS),
      createDescriptionList(stats, "rule-stats"),
      rule.withheld && createHint(withheldText),
    ),
    createTagSection("Conditions that fail", rule.failed, "error"),
    createTagSection("Conditions met only by a substitute value", rule.assumed, "warning"),
  ];
}

function createPredicateBadge(value) {
  if (value === null) return createBadge("unknown");
  return value ? createBadge("yes", "success") : createBadge("no");
}

function createPredicateRow([text, value]) {
  return createElement("div", {}, createName(text), " ", createPredicateBadge(value));
}

function createNeighborhoodSections({ neighbours: neighborCount, distances, questions }) {
  const bars = Object.entries(distances).map(([distance, recordCount]) => ({
    label: `distance ${distance}`,
    value: recordCount,
    valueText: formatNumber(recordCount),
  }));
  const predicates = Object.entries(questions);
  const predicateRows = createTruncatedList(predicates, MAX_VISIBLE_ITEMS, createPredicateRow);
  return [
    createSection(
      "Voters by distance",
      createHint("A record's distance is the number of questions that it answers differently."),
      createBarChart(bars, { maxValue: neighborCount }),
    ),
    createSection("Questions", createElement("div", { class: "predicates" }, predicateRows)),
  ];
}

export function createProbabilityChart(prediction) {
  const bars = rankClasses(prediction).map(([label, value]) => ({
    label,
    value,
    valueText: formatPercent(value),
  }));
  return bars.length > 0 && createBarChart(bars, { maxValue: 1, maxBars: MAX_VISIBLE_CLASSES });
}

function createProvenance(prediction, kind) {
  const { covered, original, version, revision, policy_revision: policyRevision } = prediction;
  const source = [
    `From version ${version}`,
    original ? "its original upload" : `revision ${formatInteger(revision)}`,
    policyRevision && `policy revision ${policyRevision}`,
  ];
  return createElement(
    "footer",
    {},
    covered && createHint("Covered: ", getDefinition(kind, "covered"), "."),
    createHint(source.filter(Boolean).join(", "), "."),
  );
}

/** `missingNames` lists the features that were sent as null. */
export function createDetailSections(prediction, kind, missingNames) {
  const imputedNames = new Set(prediction.imputed);
  const unimputedNames = missingNames.filter((name) => !imputedNames.has(name));
  const probabilityChart = createProbabilityChart(prediction);
  return [
    createTagSection("Unlike any value in training", prediction.novel, "warning"),
    createTagSection(IMPUTED_HEADING, prediction.imputed, "warning"),
    createTagSection("Missing", unimputedNames),
    probabilityChart && createSection("Probabilities", probabilityChart),
    prediction.rule && createRuleSections(prediction, kind),
    prediction.neighbourhood && createNeighborhoodSections(prediction.neighbourhood),
    createProvenance(prediction, kind),
  ];
}
