// Shows one view, and loads it again when the address, the token or the model changes.
//
// A view has `load(context, signal)`, and optionally `needsAdmin` and `getRefreshKey(modelName)`.
// `context` has `modelName`, `model` (its entry in /models, if any) and the address's `params`.

import { auth, LatestTaskRunner } from "../common/api.js";
import { createCallout, createEmptyState, getById, updateChildren } from "../common/dom.js";
import { buildRouteHash, getRoute } from "../common/router.js";
import { catalog, findLiveModel, getModelNames } from "./catalog.js";
import { createTokenRequest } from "./token.js";

// A model that learns from a stream has a new revision at every poll.
const MIN_REFRESH_INTERVAL_MILLISECONDS = 2000;
const MAX_REFRESH_INTERVAL_MILLISECONDS = 15_000;
const INTERVAL_PER_LOAD_TIME = 4; // A view that is expensive to load is refreshed less often.

const messageContainer = getById("view-message");
const taskRunner = new LatestTaskRunner();
let loaded = {};

function renderTabs(modelName, viewName) {
  // Until the models are listed, the fallback name is a guess that a link must not fix.
  const linkedName = getModelNames().includes(modelName) ? modelName : getRoute().model;
  for (const link of getById("views").children) {
    const { view } = link.dataset;
    link.href = buildRouteHash(linkedName, view);
    link.ariaCurrent = view === viewName ? "page" : null;
    if (view !== viewName) getById(view).hidden = true;
  }
}

function formatNotLiveText(modelName) {
  if (!catalog.isComplete) {
    return `No model named ${modelName} is live. Open another by name, or enter a token.`;
  }
  if (!getModelNames().length) return "No model is live yet. Upload one to begin.";
  return `No version of ${modelName} is live. Upload or activate one, or open another model.`;
}

function renderLoadError(section, modelName, error) {
  loaded.shouldRetry = error.isTransient || error.status === 404;
  section.ariaBusy = false;
  if (error.status === 404 && !findLiveModel(modelName)) {
    section.hidden = true;
    updateChildren(messageContainer, createEmptyState(formatNotLiveText(modelName)));
    return;
  }
  const problem = section.hidden ? "could not be loaded" : "is not up to date";
  updateChildren(
    messageContainer,
    createCallout("error", `This view ${problem}: ${error.message}`),
  );
}

function loadView(view, section, context, isRefresh) {
  section.ariaBusy = !isRefresh;
  taskRunner.run(
    async (signal) => {
      await view.load(context, signal);
      signal.throwIfAborted();
      loaded.duration = performance.now() - loaded.time;
      updateChildren(messageContainer);
      section.hidden = false;
      section.ariaBusy = false;
    },
    (error) => renderLoadError(section, context.modelName, error),
  );
}

function getRefreshInterval() {
  const interval = Math.min(
    INTERVAL_PER_LOAD_TIME * loaded.duration,
    MAX_REFRESH_INTERVAL_MILLISECONDS,
  );
  return Math.max(interval, MIN_REFRESH_INTERVAL_MILLISECONDS);
}

function findMissingScope(view) {
  if (view.needsAdmin && !auth.isAdmin) return "admin";
  return catalog.needsToken ? "any" : null;
}

export function renderView(viewName, view, modelName) {
  renderTabs(modelName, viewName);
  const section = getById(viewName);
  const missingScope = findMissingScope(view);
  if (missingScope) {
    taskRunner.abort();
    loaded = {};
    section.hidden = true;
    updateChildren(messageContainer, createTokenRequest(missingScope));
    return;
  }

  const model = findLiveModel(modelName);
  const { params } = getRoute();
  const keys = {
    subject: JSON.stringify([viewName, modelName, auth.isAdmin, Boolean(auth.token)]),
    state: JSON.stringify([params, model?.version, model?.policy_revision, model?.original]),
    refresh: JSON.stringify(view.getRefreshKey ? view.getRefreshKey(modelName) : model?.revision),
  };
  const isRefresh = keys.subject === loaded.subject && keys.state === loaded.state;
  if (isRefresh) {
    const isOutdated = keys.refresh !== loaded.refresh || loaded.shouldRetry;
    const isTooSoon = performance.now() - loaded.time < getRefreshInterval();
    if (!isOutdated || isTooSoon || taskRunner.isRunning || catalog.error) return;
  } else if (keys.subject !== loaded.subject) {
    section.hidden = true;
    updateChildren(messageContainer);
  }
  loaded = { ...keys, time: performance.now(), duration: 0 };
  loadView(view, section, { modelName, model, params }, isRefresh);
}

/** Makes the next `renderView` load the view at once. */
export function invalidateView() {
  loaded.state = null;
}
