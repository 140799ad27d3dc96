// The HTTP client for the server's JSON API.

const token = new URLSearchParams(location.search).get("token");
const PERMANENT_STATUSES = [400, 404, 409, 413, 422];
const NO_RESPONSE =
  "The server has stopped. Run the same command again, and open the address that it prints.";

/** A failed request. `status` is the HTTP status, or 0 if there was no response. */
export class ApiError extends Error {
  constructor(status, message) {
    super(message);
    this.status = status;
  }
}

/** Whether repeating the request that threw `error` cannot succeed. */
export function isPermanentError(error) {
  return !(error instanceof ApiError) || PERMANENT_STATUSES.includes(error.status);
}

export function buildUrl(path, query = {}) {
  return `api/${path}?${new URLSearchParams({ ...query, token })}`;
}

export function buildImageUrl(imageId, size) {
  return buildUrl(`images/${imageId}/image`, { size });
}

export async function sendRequest(method, path, { query, body } = {}) {
  const isFile = body instanceof Blob;
  const headers = { "Content-Type": isFile ? "application/octet-stream" : "application/json" };
  const options = { method, headers, body: isFile ? body : JSON.stringify(body) };
  let response;
  let text;
  try {
    response = await fetch(buildUrl(path, query), options);
    text = await response.text();
  } catch {
    throw new ApiError(0, NO_RESPONSE);
  }
  if (!response.ok) throw new ApiError(response.status, text);
  return JSON.parse(text);
}

export const getJson = (path, query) => sendRequest("GET", path, { query });
export const postJson = (path, body = {}) => sendRequest("POST", path, { body });
export const fetchImage = (imageId) => getJson(`images/${imageId}`);

/** Ask the server to prepare an image, or `region` of it. A failure only costs latency, so it is ignored. */
export function requestFocus(imageId, region = null) {
  postJson(`images/${imageId}/focus`, { window: region }).catch(() => {});
}
