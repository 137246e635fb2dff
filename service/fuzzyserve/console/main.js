// Entry point: renders the current route and polls the service for changes.

import { auth, LatestTaskRunner } from "./common/api.js";
import { getById } from "./common/dom.js";
import { getRoute } from "./common/router.js";
import { decisionsView } from "./decisions/decisions-view.js";
import { modelView } from "./model/model-view.js";
import { monitoringView } from "./monitoring/monitoring-view.js";
import { policyView } from "./policy/policy-view.js";
import { rulesView } from "./rules/rules-view.js";
import { scoreView } from "./score/score-view.js";
import { catalog, getModelNames, refreshCatalog } from "./shell/catalog.js";
import { renderModelList } from "./shell/model-list.js";
import { clearNotice, renderBanners } from "./shell/notice.js";
import { renderModelHeader } from "./shell/stats.js";
import { clearToken, promptForToken } from "./shell/token.js";
import { invalidateView, renderView } from "./shell/view-host.js";
import { tryView } from "./try/try-view.js";
import { promptForUpload } from "./versions/upload.js";
import { versionsView } from "./versions/versions-view.js";

const POLL_INTERVAL_MILLISECONDS = 1000;
const POLLS_PER_STORED_RELOAD = 5;
const VIEWS = new Map(
  Object.entries({
    try: tryView,
    model: modelView,
    rules: rulesView,
    policy: policyView,
    decisions: decisionsView,
    score: scoreView,
    monitoring: monitoringView,
    versions: versionsView,
  }),
);

const taskRunner = new LatestTaskRunner();
let fallbackModelName;
let openedSubject; // The model and the view, without the view's parameters.
let pollTimer;
let pollCount = 0;

function resolveModelName() {
  const names = catalog.isComplete ? getModelNames() : [];
  if (!names.includes(fallbackModelName)) {
    fallbackModelName = names.includes("default") ? "default" : names[0];
  }
  return getRoute().model ?? fallbackModelName ?? "default";
}

function resolveViewName() {
  const { view } = getRoute();
  return VIEWS.has(view) ? view : "try";
}

function renderPage() {
  const modelName = resolveModelName();
  const viewName = resolveViewName();
  renderModelList(modelName);
  renderModelHeader(modelName);
  renderView(viewName, VIEWS.get(viewName), modelName);
}

function pollService() {
  if (document.hidden || catalog.needsToken) return;
  pollCount += 1;
  refreshPage({ reloadStored: pollCount % POLLS_PER_STORED_RELOAD === 0 });
}

function refreshPage({ reloadStored = true, reloadView = false } = {}) {
  clearTimeout(pollTimer);
  return taskRunner.run(async (signal) => {
    const hadError = Boolean(catalog.error);
    await refreshCatalog(resolveModelName(), reloadStored, signal);
    if (catalog.needsToken && auth.token) {
      clearToken(); // The token was rotated.
      return;
    }
    if (reloadView || (hadError && !catalog.error)) invalidateView();
    renderBanners();
    renderPage();
    pollTimer = setTimeout(pollService, POLL_INTERVAL_MILLISECONDS);
  });
}

/** Returns whether the address names another model or view than at the previous call. */
function updateOpenedSubject() {
  const previousSubject = openedSubject;
  openedSubject = JSON.stringify([resolveModelName(), resolveViewName()]);
  return openedSubject !== previousSubject;
}

function promptIfTokenIsMissing() {
  if (VIEWS.get(resolveViewName()).needsAdmin && !auth.isAdmin) promptForToken("admin");
  else if (catalog.needsToken) promptForToken("any");
}

addEventListener("hashchange", () => {
  const isNewSubject = updateOpenedSubject();
  if (isNewSubject) clearNotice();
  if (catalog.isComplete || !isNewSubject) renderPage();
  if (!isNewSubject) return;
  promptIfTokenIsMissing();
  refreshPage();
});
addEventListener("authchange", () => {
  if (!auth.token) renderPage(); // What needed the token must not wait for a poll to disappear.
  refreshPage();
});
addEventListener("refreshrequest", () => refreshPage({ reloadView: true }));
document.addEventListener("visibilitychange", () => {
  if (!document.hidden) refreshPage();
});

getById("token-button").onclick = () => {
  if (auth.token) clearToken();
  else promptForToken("any");
};
getById("upload-button").onclick = async () => {
  if (auth.isAdmin || (await promptForToken("admin"))) promptForUpload(resolveModelName());
};

await refreshPage();
updateOpenedSubject();
promptIfTokenIsMissing();
