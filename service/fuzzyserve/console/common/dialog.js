// A modal form that stays open and displays the error if its submit handler throws.

import { createButton, createElement } from "./dom.js";

export const isDialogOpen = () => document.querySelector("dialog[open]") !== null;

/**
 * Resolves to the result of `onSubmit(signal)`, or to null if the dialog is closed first.
 * Closing aborts `signal`, and calls `onAbort` if a submission was in progress.
 * Editing one of `errorClearingInputs` clears the displayed error.
 */
export function openFormDialog(options) {
  const { heading, content, submitLabel, onSubmit, onAbort, errorClearingInputs = [] } = options;
  const { promise, resolve } = Promise.withResolvers();
  const controller = new AbortController();
  const errorMessage = createElement("p", { class: "error-message", role: "alert" });
  const submitButton = createElement("button", { class: "primary" }, submitLabel);
  const form = createElement(
    "form",
    { autocomplete: "off", submit: handleSubmit },
    createElement("h2", {}, heading),
    content,
    errorMessage,
    createElement(
      "div",
      { class: "toolbar" },
      submitButton,
      createButton("Close", () => dialog.close()),
    ),
  );
  const dialog = createElement("dialog", { "aria-label": heading, close: handleClose }, form);
  let isSubmitting = false;

  function setSubmitting(value) {
    isSubmitting = value;
    submitButton.ariaDisabled = value ? "true" : null;
    submitButton.textContent = value ? "Working…" : submitLabel;
  }

  async function handleSubmit(event) {
    event.preventDefault();
    if (isSubmitting) return;
    errorMessage.textContent = "";
    setSubmitting(true);
    try {
      resolve(await onSubmit(controller.signal));
      dialog.close();
    } catch (error) {
      errorMessage.textContent = error.message;
    } finally {
      setSubmitting(false);
    }
  }

  function handleClose() {
    if (isSubmitting) onAbort?.();
    controller.abort();
    dialog.remove();
    resolve(null);
  }

  for (const input of errorClearingInputs) {
    input.addEventListener("input", () => (errorMessage.textContent = ""));
  }
  document.body.append(dialog);
  dialog.showModal();
  return promise;
}
