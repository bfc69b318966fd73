// The admin API, with the token that the operator gave.

const PATIENCE_MS = 10000;

/** Throws an error with the answer's `status`, or with none if there was no answer. */
export async function ask(path, { method = "GET", body } = {}) {
  const token = sessionStorage.getItem("token");
  // A header holds bytes, so a token that is not ASCII goes as UTF-8.
  const headers = token ? { authorization: `Bearer ${String.fromCharCode(...new TextEncoder().encode(token))}` } : {};
  const response = await fetch(`api/${path}`, { method, headers, body: body && JSON.stringify(body), signal: AbortSignal.timeout(PATIENCE_MS) });
  if (response.ok) return response.json();
  const problem = await response.json().catch(() => null);
  throw Object.assign(new Error(problem?.error?.message ?? `The answer was ${response.status}.`), { status: response.status });
}

/** A query string of the fields that have a value. */
export const query = (fields) => new URLSearchParams(Object.entries(fields).filter(([, value]) => value != null && value !== "")).toString();
