// The Monitoring view: served accuracy, the rollout and drift.

import { fetchOptional, getModelPath } from "../common/api.js";
import { getById, updateChildren } from "../common/dom.js";
import { findStoredModel } from "../shell/catalog.js";
import { createDriftReport, fetchDrift } from "./drift.js";
import { createRolloutPanel } from "./rollout.js";
import { createServedScores } from "./served-scores.js";

export const monitoringView = {
  needsAdmin: true,
  getRefreshKey: () => performance.now(), // Its figures change with every request.
  async load(context, signal) {
    const { modelName } = context;
    const [drift, rollout] = await Promise.all([
      fetchDrift(context, signal),
      fetchOptional(getModelPath(modelName, "/rollout"), { signal }),
    ]);
    updateChildren(getById("served"), createServedScores(findStoredModel(modelName)));
    updateChildren(getById("rollout"), createRolloutPanel(modelName, rollout));
    updateChildren(getById("drift"), createDriftReport(drift, context));
  },
};
