// HTTP client. The token is stored only in `auth` and sent only in the Authorization header.

import { parseJson } from "./json.js";

const DEFAULT_TIMEOUT_SECONDS = 20;
// A switch responds only once every worker has loaded the version.
export const CHANGE_TIMEOUT_SECONDS = 120;

export const auth = { token: "", isAdmin: false };

/** An error response, or a network error or timeout if `status` is 0. */
export class ApiError extends Error {
  constructor(status, { error, field }) {
    super(error);
    this.status = status;
    this.field = field;
  }

  /** Whether the request may have had its effect, and may succeed if it is repeated. */
  get isTransient() {
    return this.status === 0 || this.status >= 500;
  }
}

const createNetworkError = () => new ApiError(0, { error: "the service does not answer" });

function createTimeoutError(seconds) {
  return new ApiError(0, { error: `the service did not answer within ${seconds} seconds` });
}

export function getModelPath(modelName, suffix = "") {
  return `admin/models/${encodeURIComponent(modelName)}${suffix}`;
}

function buildUrl(path, query = {}) {
  const pairs = Object.entries(query).flatMap(([name, values]) =>
    [values].flat().flatMap((value) => (value == null ? [] : [[name, value]])),
  );
  return `${path}?${new URLSearchParams(pairs)}`;
}

/** `ifMatch` is the expected version or policy revision; null means that there is none. */
function buildHeaders({ token = auth.token, ifMatch }) {
  const headers = {};
  if (token) headers.authorization = `Bearer ${token}`;
  if (ifMatch !== undefined) headers["if-match"] = `"${ifMatch ?? 0}"`;
  return headers;
}

/** Returns the JSON of a successful response, and throws an `ApiError` for any other. */
export function parseResponse(status, text) {
  if (status === 204) return {};
  let payload = null;
  try {
    payload = parseJson(text);
  } catch {
    // A proxy can return an HTML error page.
  }
  if (status < 300 && payload) return payload;
  const fallback = { error: `the service sent an unexpected response, with status ${status}` };
  throw new ApiError(status, typeof payload?.error === "string" ? payload : fallback);
}

export async function sendRequest(method, path, options = {}) {
  const { query, body, signal, timeoutSeconds = DEFAULT_TIMEOUT_SECONDS } = options;
  const timeout = new AbortController();
  const timer = setTimeout(() => timeout.abort(), 1000 * timeoutSeconds);
  let response;
  let text;
  try {
    response = await fetch(buildUrl(path, query), {
      method,
      headers: buildHeaders(options),
      body,
      signal: signal ? AbortSignal.any([signal, timeout.signal]) : timeout.signal,
      cache: "no-store",
    });
    text = await response.text();
  } catch {
    signal?.throwIfAborted();
    throw timeout.signal.aborted ? createTimeoutError(timeoutSeconds) : createNetworkError();
  } finally {
    clearTimeout(timer);
  }
  signal?.throwIfAborted();
  return parseResponse(response.status, text);
}

/** Resolves to null instead of throwing for status 404. */
export async function fetchOptional(path, options) {
  try {
    return await sendRequest("GET", path, options);
  } catch (error) {
    if (error.status === 404) return null;
    throw error;
  }
}

/**
 * Resolves to the response's status and its body as a Blob. It times out only without progress,
 * which `fetch` does not report for an upload. `onProgress` gets the fraction that has been sent.
 */
export function sendFile(method, path, file, options) {
  const { query, signal, onProgress } = options;
  signal.throwIfAborted();
  const { promise, resolve, reject } = Promise.withResolvers();
  const request = new XMLHttpRequest();
  let timer;

  function abortWith(error) {
    reject(error);
    request.abort();
  }

  function restartTimer() {
    clearTimeout(timer);
    const onTimeout = () => abortWith(createTimeoutError(CHANGE_TIMEOUT_SECONDS));
    timer = setTimeout(onTimeout, 1000 * CHANGE_TIMEOUT_SECONDS);
  }

  request.open(method, buildUrl(path, query));
  for (const header of Object.entries(buildHeaders(options))) request.setRequestHeader(...header);
  request.responseType = "blob";
  request.upload.onprogress = ({ loaded, total }) => {
    restartTimer();
    onProgress?.(total ? loaded / total : 1);
  };
  request.onprogress = restartTimer;
  request.onload = () => resolve({ status: request.status, body: request.response ?? new Blob() });
  request.onerror = () => reject(createNetworkError());
  signal.addEventListener("abort", () => abortWith(signal.reason));
  restartTimer();
  request.send(file);
  return promise.finally(() => clearTimeout(timer));
}

/** Starting a task aborts the previous one, so that a stale response is never rendered. */
export class LatestTaskRunner {
  #controller = null;

  get isRunning() {
    return this.#controller !== null;
  }

  abort() {
    this.#controller?.abort();
    this.#controller = null;
  }

  async run(task, onApiError) {
    this.abort();
    this.#controller = new AbortController();
    const { signal } = this.#controller;
    try {
      await task(signal);
    } catch (error) {
      if (signal.aborted) return;
      if (!(error instanceof ApiError)) throw error;
      onApiError(error);
    } finally {
      if (!signal.aborted) this.#controller = null;
    }
  }
}
