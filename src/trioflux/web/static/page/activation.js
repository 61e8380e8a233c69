// Makes a double click, a double tap or a repeated Enter one action. The first activation may put
// another control under the pointer or the focus, which the user has not seen yet.

import { getElement } from "./dom.js";

const REPEAT_INTERVAL_MS = 500;
const clickBlocker = getElement("click-blocker");
let blockerTimer;
let keyActivationTime = -Infinity;

function blockRepeatedActivation({ target, detail, clientX, clientY, timeStamp }) {
  if (!target.closest("button:not(.copy), nav a")) return;
  if (detail === 0) {
    keyActivationTime = timeStamp;
    return;
  }
  Object.assign(clickBlocker.style, { left: `${clientX}px`, top: `${clientY}px` });
  clickBlocker.hidden = false;
  clearTimeout(blockerTimer);
  blockerTimer = setTimeout(() => (clickBlocker.hidden = true), REPEAT_INTERVAL_MS);
}

function ignoreRepeatedKey(event) {
  if (event.key !== "Enter" && event.key !== " ") {
    keyActivationTime = -Infinity;
  } else if (event.timeStamp - keyActivationTime < REPEAT_INTERVAL_MS) {
    if (event.repeat) keyActivationTime = event.timeStamp;
    event.preventDefault();
    event.stopPropagation();
  }
}

addEventListener("click", blockRepeatedActivation, { capture: true });
addEventListener("keydown", ignoreRepeatedKey, { capture: true });
addEventListener("input", () => (keyActivationTime = -Infinity));
clickBlocker.onmousedown = (event) => event.preventDefault(); // keeps the focus where it is
