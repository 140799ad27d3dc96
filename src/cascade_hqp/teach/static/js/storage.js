// JSON values in `localStorage`, which may be full or disabled.

/** Return whether `value` was stored. */
export function writeItem(key, value) {
  return accessStorage(false, (storage) => {
    storage.setItem(key, JSON.stringify(value));
    return true;
  });
}

export const readItem = (key) => accessStorage(null, (storage) => JSON.parse(storage.getItem(key)));
export const removeItem = (key) => accessStorage(null, (storage) => storage.removeItem(key));

export function listKeys(prefix) {
  const keys = accessStorage([], (storage) => Object.keys(storage));
  return keys.filter((key) => key.startsWith(prefix)).sort();
}

function accessStorage(fallback, operation) {
  try {
    return operation(localStorage);
  } catch {
    return fallback;
  }
}
