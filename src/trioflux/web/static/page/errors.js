// Error messages for the page's users.

import { classifyStreamError } from "../client.js";

/** Returns a sentence that describes the failed request's `error`. */
export function describeError(error) {
  if (error.status === 413) return "This exceeds the server's size limit.";
  const message = classifyStreamError(error).message ?? "";
  return message.charAt(0).toUpperCase() + message.slice(1);
}
