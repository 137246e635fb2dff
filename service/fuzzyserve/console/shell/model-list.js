// The model list in the sidebar.

import { createElement, getById, updateChildren } from "../common/dom.js";
import { buildRouteHash } from "../common/router.js";
import { catalog, findLiveModel, getModelNames } from "./catalog.js";

const openModelForm = getById("model-form");

function formatModelStatus(name) {
  const version = findLiveModel(name)?.version;
  if (version) return `v${version}`;
  return catalog.isComplete && "not live";
}

function createModelItem(name, isCurrent) {
  const link = createElement(
    "a",
    { href: buildRouteHash(name), "data-key": name, "aria-current": isCurrent && "page" },
    createElement("span", {}, name),
    " ",
    createElement("span", { class: "muted" }, formatModelStatus(name)),
  );
  return createElement("li", {}, link);
}

export function renderModelList(currentName) {
  const names = catalog.isComplete ? getModelNames() : [currentName];
  const hint = catalog.isComplete ? !names.length && "None yet." : "A token lists every model.";
  openModelForm.hidden = catalog.isComplete;
  updateChildren(
    getById("models"),
    names.map((name) => createModelItem(name, name === currentName)),
    hint && createElement("li", { class: "hint" }, hint),
  );
}

openModelForm.onsubmit = (event) => {
  event.preventDefault();
  location.hash = buildRouteHash(openModelForm.elements[0].value.trim());
  openModelForm.reset();
};
