// Prompts for a token, and asks the service whether it is the admin or the classify token.

import { auth, sendRequest } from "../common/api.js";
import { isDialogOpen, openFormDialog } from "../common/dialog.js";
import {
  createButton,
  createElement,
  createEmptyState,
  createHint,
  createLabel,
  getById,
} from "../common/dom.js";

const ADMIN_HELP =
  "The admin token is FUZZYSERVE_ADMIN_TOKEN, or else in the file that the server named when it " +
  "started.";

async function validateToken(token, scope, signal) {
  if (!/^[ -~]+$/.test(token)) throw new Error("A token is printable ASCII text.");
  let tokenScope;
  try {
    tokenScope = (await sendRequest("GET", "models", { token, signal })).token;
  } catch (error) {
    if (error.status !== 401) throw new Error(`The token could not be checked: ${error.message}.`);
  }
  if (!tokenScope) throw new Error("That token is not valid.");
  if (scope === "admin" && tokenScope !== "admin") {
    throw new Error("That is the classify token. This needs the admin token.");
  }
  return { token, isAdmin: tokenScope === "admin" };
}

function setCredentials({ token, isAdmin }) {
  Object.assign(auth, { token, isAdmin });
  getById("token-button").textContent = token ? "Forget token" : "Enter token";
  getById("token-scope").textContent = token ? (isAdmin ? "admin" : "classify only") : "";
  dispatchEvent(new Event("authchange"));
}

export function clearToken() {
  setCredentials({ token: "", isAdmin: false });
}

/** `scope` is "admin" or "any". Resolves to true if a token that is valid for it was entered. */
export async function promptForToken(scope) {
  if (isDialogOpen()) return false;
  const input = createElement("input", {
    type: "password",
    autocomplete: "current-password",
    required: true,
  });
  const help =
    scope === "admin" ? ADMIN_HELP : `Give the classify or the admin token. ${ADMIN_HELP}`;
  const credentials = await openFormDialog({
    heading: scope === "admin" ? "This needs the admin token" : "Enter a token",
    content: [createHint(help), createLabel("Token", input)],
    submitLabel: "Use token",
    onSubmit: (signal) => validateToken(input.value.trim(), scope, signal),
  });
  if (credentials) setCredentials(credentials);
  return Boolean(credentials);
}

export function createTokenRequest(scope) {
  return createEmptyState(
    scope === "admin" ? "This needs the admin token." : "This service needs a token.",
    createButton("Enter the token", () => promptForToken(scope), { "data-key": `token-${scope}` }),
  );
}
