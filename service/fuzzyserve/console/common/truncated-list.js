// Incremental rendering of lists that can have thousands of items.

import { createButton, createElement } from "./dom.js";
import { formatInteger } from "./format.js";

const EXPAND_BATCH_SIZE = 500;

// The button would take as much space as a single remaining item.
export const isTruncated = (items, limit) => items.length > limit + 1;

/** Returns nodes for the first `limit` items, and a button that renders the next batch. */
export function createTruncatedList(items, limit, createItem, buttonWrapperTag = "span") {
  if (!isTruncated(items, limit)) return items.map(createItem);

  let visibleCount = limit;
  const formatLabel = () => `… ${formatInteger(items.length - visibleCount)} more`;
  const expandButton = createButton(formatLabel(), appendBatch, { class: "show-more" });
  const wrapper = createElement(buttonWrapperTag, { class: "list-expander" }, expandButton);

  function appendBatch() {
    const batch = items.slice(visibleCount, visibleCount + EXPAND_BATCH_SIZE);
    wrapper.before(...batch.map((item, offset) => createItem(item, visibleCount + offset)));
    visibleCount += EXPAND_BATCH_SIZE;
    if (visibleCount < items.length) expandButton.textContent = formatLabel();
    else wrapper.remove();
  }

  return [...items.slice(0, limit).map(createItem), wrapper];
}
