// A filter form whose values are parameters of the address.

import { createDebouncedCall } from "./debounce.js";
import { getRoute } from "./router.js";

const listControls = (form) => [...form.elements].filter((control) => control.name);

function readValue(control) {
  if (control.type === "checkbox") return control.checked ? "true" : null;
  return control.value || null;
}

/**
 * Calls `onChange` with the form's values by name, which are null if empty. Returns a function that
 * fills the form from the address's parameters.
 */
export function bindAddressForm(form, onChange) {
  let isEditing = false; // While the address lags behind the form, it must not overwrite it.
  const scheduleChange = createDebouncedCall(submitValues);

  function submitValues() {
    scheduleChange.cancel();
    isEditing = false;
    if (!form.checkVisibility()) return; // The user has opened another view meanwhile.
    onChange(
      Object.fromEntries(listControls(form).map((control) => [control.name, readValue(control)])),
    );
  }

  form.oninput = ({ target }) => {
    isEditing = true;
    if (["text", "search"].includes(target.type)) scheduleChange();
    else submitValues();
  };
  form.onsubmit = (event) => {
    event.preventDefault();
    submitValues();
  };
  return function fillForm() {
    if (isEditing) return;
    const { params } = getRoute();
    for (const control of listControls(form)) {
      const value = params[control.name] ?? "";
      if (control.type === "checkbox") control.checked = value === "true";
      else if (control.value !== value) control.value = value;
    }
  };
}
