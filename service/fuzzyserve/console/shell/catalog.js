// The polled state of the service: its live models, their counters and the stored versions.

import { ApiError, auth, sendRequest } from "../common/api.js";
import { recordActivity } from "./metrics.js";

const POLL_TIMEOUT_SECONDS = 5;
const MAX_REPLICAS_PER_POLL = 16;

export const catalog = {
  live: [], // From /models.
  isComplete: false, // Whether `live` has every model, and not only the open one.
  needsToken: false,
  activity: null, // From /activity. Null if the token cannot read it, as is `stored`.
  stored: null, // From /admin/models.
  error: null, // If set, the values above are those of `updatedAt`.
  storedError: null, // Listing the versions needs Redis, which classification does not.
  updatedAt: null,
};

let tokenWithoutActivity = null; // Avoids polling /activity with a token that already got a 401.

const findByName = (models, name) => models?.find((model) => model.name === name);
export const findLiveModel = (name) => findByName(catalog.live, name);
export const findModelActivity = (name) => findByName(catalog.activity, name);
export const findStoredModel = (name) => findByName(catalog.stored, name);

export function getModelNames() {
  const models = [...catalog.live, ...(catalog.stored ?? [])];
  return [...new Set(models.map((model) => model.name))].sort();
}

function sendPoll(path, signal, query) {
  return sendRequest("GET", path, { query, signal, timeoutSeconds: POLL_TIMEOUT_SECONDS });
}

/** Repeats until a replica answers twice, since a round-robin proxy could always pick the same. */
async function fetchActivity(signal) {
  const responses = new Map();
  while (responses.size < MAX_REPLICAS_PER_POLL) {
    const response = await sendPoll("activity", signal);
    if (responses.has(response.replica)) break;
    responses.set(response.replica, response);
  }
  recordActivity([...responses.values()]);
  return [...responses.values()].at(-1).models;
}

async function refreshActivity(signal) {
  try {
    const canRead = catalog.isComplete && tokenWithoutActivity !== auth.token;
    catalog.activity = canRead ? await fetchActivity(signal) : null;
  } catch (error) {
    if (error.status !== 401) throw error;
    tokenWithoutActivity = auth.token;
    catalog.activity = null;
  }
}

export async function fetchStoredModels(signal) {
  const response = await sendPoll("admin/models", signal);
  return response.models;
}

/** Whether a live model has another version or policy than the listed one. */
function isStoredOutdated() {
  return catalog.live.some((model) => {
    const stored = findStoredModel(model.name);
    return stored?.version !== model.version || stored.policy_revision !== model.policy_revision;
  });
}

/** Listing the stored models queries Redis, so a list that seems current is kept unless `force`. */
async function refreshStored(force, signal) {
  if (!auth.isAdmin) {
    Object.assign(catalog, { stored: null, storedError: null });
  } else if (force || (!catalog.storedError && (!catalog.stored || isStoredOutdated()))) {
    try {
      Object.assign(catalog, { stored: await fetchStoredModels(signal), storedError: null });
    } catch (error) {
      if (!(error instanceof ApiError)) throw error;
      catalog.storedError = error;
    }
  }
}

export async function refreshCatalog(modelName, reloadStored, signal) {
  try {
    const { models, complete } = await sendPoll("models", signal, { model: modelName });
    Object.assign(catalog, { live: models, isComplete: complete, needsToken: false });
    await refreshActivity(signal);
    await refreshStored(reloadStored, signal);
    Object.assign(catalog, { error: null, updatedAt: new Date() });
  } catch (error) {
    if (!(error instanceof ApiError)) throw error;
    catalog.needsToken = error.status === 401;
    catalog.error = catalog.needsToken ? null : error;
    if (catalog.needsToken) {
      Object.assign(catalog, { live: [], isComplete: false, activity: null, stored: null });
    }
  }
}

/** Asks the page to poll now, after a change that it has made. */
export function requestRefresh() {
  dispatchEvent(new Event("refreshrequest"));
}
