// The heading and the live statistics of the open model.

import {
  createElement,
  createSvgElement,
  getById,
  setText,
  updateChildren,
} from "../common/dom.js";
import {
  formatCount,
  formatInteger,
  formatNumber,
  formatPercent,
  NO_DATA,
} from "../common/format.js";
import { catalog, findLiveModel, findModelActivity } from "./catalog.js";
import { countReplicas, getCoverageCounts, getThroughputHistory } from "./metrics.js";

const KIND_NAMES = { rules: "rule base", hamming: "Hamming" };

export const formatKind = (kind) => KIND_NAMES[kind] ?? kind;

function createStat(name, { value, caption, chart }) {
  return createElement(
    "div",
    {},
    createElement("dt", {}, name),
    createElement("dd", {}, createElement("strong", {}, value), chart),
    createElement("dd", { class: "muted" }, caption),
  );
}

function createSparkline(rates) {
  const maxRate = Math.max(...rates, 1e-9); // The lower bound avoids division by zero.
  const points = rates.map((rate, index) => `${index},${1 - rate / maxRate}`).join(" ");
  return createSvgElement(
    "svg",
    { viewBox: `0 0 ${rates.length - 1} 1`, preserveAspectRatio: "none", "aria-hidden": "true" },
    createSvgElement("polyline", { points }),
  );
}

function describeThroughput({ name }) {
  const rates = getThroughputHistory(name);
  const replicaCount = countReplicas();
  return {
    value: rates.length ? formatNumber(Number(rates.at(-1).toFixed(1))) : NO_DATA,
    caption: `answers a second${replicaCount > 1 ? `, on ${replicaCount} replicas` : ""}`,
    chart: rates.length > 1 && createSparkline(rates),
  };
}

function describeCoverage({ name }) {
  const { answers, uncovered, isRecent } = getCoverageCounts(name);
  if (!answers) return { value: NO_DATA, caption: "no answers yet" };
  return {
    value: formatPercent(1 - uncovered / answers),
    caption: `of ${formatCount(answers, isRecent ? "recent answer" : "answer")}`,
  };
}

function describeAccuracy({ accuracy, learned }) {
  return {
    value: accuracy === null ? NO_DATA : formatPercent(accuracy),
    caption: `${formatCount(learned, "example")} learned`,
  };
}

function formatSummary(model) {
  const parts = [
    formatKind(model.kind),
    `version ${model.version}`,
    model.original ? "original upload" : `revision ${formatInteger(model.revision)}`,
    model.policy_revision && `policy ${model.policy_revision}`,
  ];
  return parts.filter(Boolean).join(" · ");
}

export function renderModelHeader(modelName) {
  const model = findLiveModel(modelName);
  const activity = findModelActivity(modelName);
  document.title = `${modelName} · fuzzyserve`;
  setText(getById("model-name"), modelName);
  setText(getById("model-summary"), model ? formatSummary(model) : "");
  getById("stats").hidden = !activity;
  if (!activity) return;
  const coverageName = model?.kind === "hamming" ? "Within the radius" : "Covered by a rule";
  const names = ["Throughput", coverageName, "Stream accuracy"];
  const stats = [describeThroughput, describeCoverage, describeAccuracy].map((describe) =>
    catalog.error ? { value: NO_DATA, caption: "unknown" } : describe(activity),
  );
  updateChildren(
    getById("stats"),
    stats.map((stat, index) => createStat(names[index], stat)),
  );
}
