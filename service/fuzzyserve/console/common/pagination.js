// Previous and Next buttons with the range of the visible items.

import { createButton, createElement, setChildren } from "./dom.js";
import { formatInteger } from "./format.js";

/** Returns the zero-based page index for the one-based `page` parameter of the address. */
export function parsePageIndex(text) {
  return /^[1-9]\d{0,8}$/.test(text) ? Number(text) - 1 : 0;
}

export const formatPageParam = (pageIndex) => (pageIndex > 0 ? pageIndex + 1 : null);

export function clampPageIndex(pageIndex, pageSize, total) {
  return Math.max(0, Math.min(pageIndex, Math.ceil(total / pageSize) - 1));
}

/** `noun` is capitalized and plural. `onSelect` gets the index of the requested page. */
export function renderPagination(container, { noun, pageIndex, pageSize, total, onSelect }) {
  // Uses aria-disabled, because the disabled attribute would remove focus from the button.
  function createPageButton(label, index) {
    const exists = index >= 0 && index * pageSize < total;
    const attributes = { "data-key": label, "aria-disabled": !exists && "true" };
    return createButton(label, () => exists && onSelect(index), attributes);
  }

  const first = formatInteger(pageIndex * pageSize + 1);
  const last = formatInteger(Math.min(total, (pageIndex + 1) * pageSize));
  setChildren(
    container,
    total > pageSize && [
      createElement(
        "span",
        { class: "muted" },
        `${noun} ${first} to ${last} of ${formatInteger(total)}`,
      ),
      createPageButton("Previous", pageIndex - 1),
      createPageButton("Next", pageIndex + 1),
    ],
  );
}

/** Moves the view and the keyboard focus to `node`, which needs tabindex="-1". */
export function moveToTop(node) {
  node.focus({ preventScroll: true });
  if (node.getBoundingClientRect().top < 0) node.scrollIntoView();
}
