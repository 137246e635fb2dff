// Derives rates from /activity counters. Behind a proxy, samples come from several replicas.

import { computeSum } from "../common/numbers.js";

const THROUGHPUT_WINDOW_SECONDS = 5;
const RETENTION_SECONDS = 60;
const MAX_HISTORY_LENGTH = 60;

let samples = [];
const throughputByModel = new Map();

/** Returns, per replica, the increase of the counters of `modelName` in `windowSeconds`. */
function computeCounterDeltas(modelName, windowSeconds) {
  const windowStart = performance.now() - 1000 * windowSeconds;
  const intervalsByReplica = new Map();
  for (const { replica, receivedAt, replicaSeconds, models } of samples) {
    if (!models.has(modelName)) continue;
    const counters = { ...models.get(modelName), replicaSeconds };
    const interval = intervalsByReplica.get(replica);
    const isCounterReset = interval && counters.answers < interval.last.answers;
    const isBaseline = !interval || receivedAt < windowStart || isCounterReset;
    const first = isBaseline ? counters : interval.first;
    intervalsByReplica.set(replica, { first, last: counters });
  }
  return [...intervalsByReplica.values()].map(({ first, last }) => ({
    seconds: last.replicaSeconds - first.replicaSeconds,
    answers: last.answers - first.answers,
    uncovered: last.uncovered - first.uncovered,
    totals: last,
  }));
}

function updateThroughput(modelName) {
  const deltas = computeCounterDeltas(modelName, THROUGHPUT_WINDOW_SECONDS);
  const replicaRates = deltas
    .filter((delta) => delta.seconds > 0)
    .map((delta) => delta.answers / delta.seconds);
  if (!replicaRates.length) return;
  const rates = [...getThroughputHistory(modelName), computeSum(replicaRates)];
  throughputByModel.set(modelName, rates.slice(-MAX_HISTORY_LENGTH));
}

/** `responses` has the /activity responses of one poll. */
export function recordActivity(responses) {
  const now = performance.now();
  samples = samples.filter((sample) => now - sample.receivedAt < 1000 * RETENTION_SECONDS);
  for (const { replica, seconds, models } of responses) {
    const modelsByName = new Map(models.map((model) => [model.name, model]));
    samples.push({ replica, receivedAt: now, replicaSeconds: seconds, models: modelsByName });
  }
  for (const { name } of responses.at(-1).models) updateThroughput(name);
}

/** Returns predictions per second, oldest first. */
export function getThroughputHistory(modelName) {
  return throughputByModel.get(modelName) ?? [];
}

/** Returns counts for the retention window, or lifetime totals if it has no predictions. */
export function getCoverageCounts(modelName) {
  const deltas = computeCounterDeltas(modelName, RETENTION_SECONDS);
  const isRecent = deltas.some((delta) => delta.answers > 0);
  const counters = isRecent ? deltas : deltas.map((delta) => delta.totals);
  return {
    answers: computeSum(counters.map(({ answers }) => answers)),
    uncovered: computeSum(counters.map(({ uncovered }) => uncovered)),
    isRecent,
  };
}

/** Returns the number of replicas that have responded within the throughput window. */
export function countReplicas() {
  const windowStart = performance.now() - 1000 * THROUGHPUT_WINDOW_SECONDS;
  const recentSamples = samples.filter((sample) => sample.receivedAt >= windowStart);
  return new Set(recentSamples.map((sample) => sample.replica)).size;
}
