// Compares a shadow or a canary with the active version.

import { createPairedBars } from "../charts/paired-bars.js";
import {
  createBadge,
  createButton,
  createCallout,
  createColumns,
  createElement,
  createHint,
  createTable,
} from "../common/dom.js";
import {
  formatCount,
  formatInteger,
  formatNumber,
  formatPercent,
  formatSigned,
  NO_DATA,
  toPercentage,
} from "../common/format.js";
import { computeSum } from "../common/numbers.js";
import { findStoredModel } from "../shell/catalog.js";
import { promptForSwitch } from "../versions/version-switch.js";
import {
  promptForRollout,
  promptForRolloutChange,
  promptForRolloutStop,
} from "./rollout-dialogs.js";

const DIFFERENCE_DIGITS = 3;

function createVerdict({ log_loss_difference: difference, labels, version, regression }) {
  // The service also reports a candidate that rejects requests, whatever its log loss.
  if (regression && !(difference?.low > 0)) {
    return createCallout("error", `Version ${version} is worse: ${regression}.`);
  }
  if (!difference)
    return createHint("Which is better shows once /feedback has labels for its requests.");
  const [mean, low, high] = [difference.mean, difference.low, difference.high].map((value) =>
    formatSigned(value, DIFFERENCE_DIGITS),
  );
  const evidence =
    `On ${formatCount(labels, "label")}, its log loss differs by ${mean} ` +
    `(95% interval ${low} to ${high}).`;
  if (difference.high < 0)
    return createCallout("success", `Version ${version} is better. ${evidence}`);
  if (difference.low > 0) return createCallout("error", `Version ${version} is worse. ${evidence}`);
  return createCallout("", `No clear difference so far. ${evidence}`);
}

function formatAgreement({ agreement, decision_agreement: decisionAgreement, examples, skipped }) {
  if (agreement === null) return "No request has been compared yet.";
  const decisionText =
    decisionAgreement === null
      ? ""
      : ` and on ${formatPercent(decisionAgreement)} of the decisions`;
  const skippedText = skipped ? ` Another ${formatInteger(skipped)} were skipped.` : "";
  return (
    `Over ${formatCount(examples, "example")}, the two agree on ` +
    `${formatPercent(agreement)} of the classes${decisionText}.${skippedText}`
  );
}

function createMixChart(heading, key, { active, candidate }) {
  const counts = [active, candidate].map((side) => new Map(Object.entries(side[key] ?? {})));
  const totals = counts.map((side) => computeSum([...side.values()]));
  const bins = [...new Set(counts.flatMap((side) => [...side.keys()]))]
    .map((label) => {
      const [before, after] = counts.map(
        (side, index) => (side.get(label) ?? 0) / (totals[index] || 1),
      );
      return { label, before, after };
    })
    .sort((left, right) => right.before - left.before);
  return (
    bins.length > 0 &&
    createElement(
      "figure",
      { class: "mix-chart", "aria-label": heading },
      createElement("h3", {}, heading),
      createPairedBars(bins, `version ${active.version}`, `version ${candidate.version}`),
    )
  );
}

function createComparisonTable({ active, candidate }) {
  const sides = [active, candidate];
  return createTable(
    ["Measure", `Version ${active.version} (live)`, `Version ${candidate.version}`],
    [
      [
        "Log loss",
        ...sides.map((side) => (side.log_loss === null ? NO_DATA : formatNumber(side.log_loss))),
      ],
      ["Errors", ...sides.map((side) => formatInteger(side.errors))],
    ],
    "comparison",
  );
}

function createLeftBehindCallout({ left_behind: exampleCount, version, active }) {
  if (!exampleCount) return null;
  return createCallout(
    "warning",
    `Only version ${active.version} has learned ${formatCount(exampleCount, "example")} from `,
    `before the rollout. Promoting version ${version} does not carry that learning over.`,
  );
}

function describeRollout(rollout) {
  const { name, version, shadow, fraction, state, stop_reason: stopReason, active } = rollout;
  const isRunning = state === "running";
  const role = shadow
    ? "a shadow: it answers no request"
    : `a canary for ${toPercentage(fraction)}% of the requests`;
  const promote = () => promptForSwitch({ name, version: active.version }, version, "activate");
  const overview = [
    createElement(
      "p",
      {},
      `Version ${version} ${isRunning ? "is" : "was"} ${role}. `,
      formatAgreement(rollout),
    ),
    stopReason ? createCallout("error", `It was stopped: ${stopReason}.`) : createVerdict(rollout),
    createLeftBehindCallout(rollout),
    createComparisonTable(rollout),
  ];
  const actions = createElement(
    "div",
    { class: "toolbar", "data-model": name },
    createButton(`Promote version ${version}`, promote, { "data-key": "promote" }),
    isRunning &&
      createButton("Change", () => promptForRolloutChange(rollout), { "data-key": "change" }),
    createButton(isRunning ? "Stop" : "Remove", () => promptForRolloutStop(rollout), {
      "data-key": "stop",
    }),
  );
  const heading = createElement(
    "h2",
    {},
    "Rollout ",
    createBadge(state, isRunning ? "success" : "error"),
  );
  return [
    createElement("div", { class: "section-header" }, heading, actions),
    createColumns(overview, [
      createMixChart("Decisions", "decisions", rollout),
      createMixChart("Classes", "classes", rollout),
    ]),
  ];
}

/** `rollout` is null if there is none. */
export function createRolloutPanel(modelName, rollout) {
  if (rollout) return describeRollout(rollout);
  const hasCandidate = findStoredModel(modelName)?.versions.some(({ active }) => !active);
  const start = () => promptForRollout(findStoredModel(modelName));
  return [
    createElement("h2", {}, "Rollout"),
    createHint(
      "None is running. A rollout compares a stored version with the live one on real requests.",
      !hasCandidate && " First upload a version without switching to it.",
    ),
    hasCandidate &&
      createElement(
        "div",
        { "data-model": modelName },
        createButton("Start a rollout", start, { "data-key": "start" }),
      ),
  ];
}
