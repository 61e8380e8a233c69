// Coordination between tabs. Over HTTP/1.1 a browser allows six connections per server across all
// tabs, so six open streams would block a stop request. Only a tab that holds one of three slots
// keeps its stream open; the others poll.

const SLOT_COUNT = 3;
const channel = new BroadcastChannel("trioflux");

/** Notifies the other tabs that `sessionId` has changed, ahead of their next poll. */
export const broadcast = (sessionId) => channel.postMessage(sessionId);
export const onBroadcast = (listener) =>
  channel.addEventListener("message", (event) => listener(event.data));

/** Returns whether this tab may keep a stream open. The slot is released when `signal` aborts. */
export async function acquireStreamSlot(signal) {
  if (document.hidden) return false;
  // Web Locks require a secure context. Without them, only the focused tab has a slot.
  if (!navigator.locks) return document.hasFocus();
  for (let slot = 0; slot < SLOT_COUNT; slot += 1) {
    const isAcquired = await new Promise((resolve) => {
      navigator.locks.request(`trioflux-stream-${slot}`, { ifAvailable: true }, async (lock) => {
        resolve(Boolean(lock));
        if (lock && !signal.aborted)
          await new Promise((release) => signal.addEventListener("abort", release));
      });
    });
    if (isAcquired) return true;
  }
  return false;
}

/** Calls `listener` when this tab must release its slot, until `signal` aborts. */
export function onSlotLost(listener, signal) {
  document.addEventListener("visibilitychange", listener, { signal });
  if (!navigator.locks) addEventListener("blur", listener, { signal });
}
