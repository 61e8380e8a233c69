// What a tab keeps across a reload: the token, and what the user has not yet sent to each session.

export const baseUrl = new URL("..", import.meta.url);
const PREFIX = `trioflux ${baseUrl.pathname} `;

export const readItem = (name) => JSON.parse(sessionStorage.getItem(PREFIX + name));

/** Stores the JSON `value` under `name`. Null removes the item. */
export function writeItem(name, value) {
  sessionStorage.removeItem(PREFIX + name);
  try {
    if (value !== null) sessionStorage.setItem(PREFIX + name, JSON.stringify(value));
  } catch (error) {
    // A draft above the quota can still be sent. It only does not survive a reload.
    if (error.name !== "QuotaExceededError") throw error;
  }
}

export function clearItems() {
  for (const key of Object.keys(sessionStorage))
    if (key.startsWith(PREFIX)) sessionStorage.removeItem(key);
}
