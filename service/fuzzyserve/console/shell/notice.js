// The banners above the view: the result of the last change, and a warning about stale data.

import { getById, setText } from "../common/dom.js";
import { catalog, findLiveModel, findStoredModel } from "./catalog.js";

const noticeNode = getById("notice");
let isNoticeTrue = null;

/** The notice is removed by the first poll after which `isStillTrue()` is false. */
export function showNotice(text, { isStillTrue = () => true, variant = "success" } = {}) {
  isNoticeTrue = isStillTrue;
  noticeNode.className = `notice ${variant}`;
  noticeNode.textContent = text;
  noticeNode.focus();
}

export function clearNotice() {
  isNoticeTrue = null;
  noticeNode.textContent = "";
}

/** Returns a condition for `showNotice` that holds while `key` of the model has `value`. */
export function createModelCondition(modelName, key, value) {
  return () => (findStoredModel(modelName) ?? findLiveModel(modelName))?.[key] === value;
}

function formatWarning() {
  if (catalog.error) {
    const time = catalog.updatedAt?.toLocaleTimeString("en-GB");
    const age = time ? ` What is shown is from ${time}.` : "";
    return `Not up to date: ${catalog.error.message}.${age} The page keeps trying.`;
  }
  return catalog.storedError
    ? `The versions are not up to date: ${catalog.storedError.message}`
    : "";
}

export function renderBanners() {
  setText(getById("connection-error"), formatWarning());
  const isCurrent = !catalog.error && !catalog.storedError;
  if (isCurrent && isNoticeTrue && !isNoticeTrue()) clearNotice();
}
