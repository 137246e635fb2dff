// The model, the view and its parameters are in the URL fragment, so that links and Back work.

const DEFAULT_VIEW = "try";

export function getRoute() {
  const {
    model = null,
    view,
    ...params
  } = Object.fromEntries(new URLSearchParams(location.hash.slice(1)));
  return { model, view: view || DEFAULT_VIEW, params };
}

/** Omits `model` and each of `params` that is null or undefined. */
export function buildRouteHash(model, view = getRoute().view, params = {}) {
  const entries = Object.entries({ model, view, ...params }).filter(([, value]) => value != null);
  return `#${new URLSearchParams(entries)}`;
}

/** Merges `changes` into the current view's parameters. `replace` adds no history entry. */
export function updateRouteParams(model, changes, { replace = false } = {}) {
  const { view, params } = getRoute();
  const hash = buildRouteHash(model, view, { ...params, ...changes });
  if (replace) location.replace(hash);
  else location.assign(hash);
}
