// Scrolls to the newest text, unless the user has scrolled up.

import { getElement } from "./dom.js";

const END_DISTANCE_PX = 8;
// New text moves the end while the user scrolls towards it.
const RESUME_DISTANCE_PX = 80;
const scroller = getElement("scroller");
let isAutoScrolling = true;
let isPointerDown = false;
let lastScrollTop = 0;

const getDistanceToEnd = () => scroller.scrollHeight - scroller.scrollTop - scroller.clientHeight;

function setAutoScrolling(isEnabled) {
  isAutoScrolling = isEnabled;
  getElement("jump").hidden = isEnabled || getDistanceToEnd() < END_DISTANCE_PX;
}

export function scrollToEnd() {
  scroller.scrollTop = scroller.scrollHeight;
  lastScrollTop = scroller.scrollTop;
  setAutoScrolling(true);
}

/** Calls `update` and returns its result. The element `anchor` keeps its position on the screen. */
export function preserveScrollPosition(anchor, update) {
  const top = anchor?.getBoundingClientRect().top;
  const result = update();
  if (anchor?.isConnected && !isAutoScrolling)
    scroller.scrollTop += anchor.getBoundingClientRect().top - top;
  return result;
}

function followContent() {
  // A control that moved between the press and the release would miss its click.
  if (isAutoScrolling && !isPointerDown) scrollToEnd();
  else setAutoScrolling(isAutoScrolling);
}

scroller.addEventListener("scroll", () => {
  const distance = getDistanceToEnd();
  // New text also increases the distance to the end, so only an upward scroll disables this.
  if (scroller.scrollTop < lastScrollTop) setAutoScrolling(distance < END_DISTANCE_PX);
  else if (scroller.scrollTop > lastScrollTop && distance < RESUME_DISTANCE_PX)
    setAutoScrolling(true);
  lastScrollTop = scroller.scrollTop;
});
scroller.addEventListener("keydown", (event) => {
  if (event.key !== "End" || event.target.closest("input, textarea, pre")) return;
  event.preventDefault();
  scrollToEnd();
});
// What the user expands stays in view, except in the turn that is being written.
scroller.addEventListener("click", ({ target }) => {
  if (target.closest("summary, .earlier, .edit-message") && !target.closest("[aria-busy=true]"))
    setAutoScrolling(false);
});
scroller.addEventListener("pointerdown", () => (isPointerDown = true));
for (const type of ["pointerup", "pointercancel", "contextmenu"]) {
  addEventListener(type, () => {
    isPointerDown = false;
    requestAnimationFrame(followContent);
  });
}
getElement("jump").onclick = () => {
  scrollToEnd();
  scroller.focus();
};

const observer = new ResizeObserver(followContent);
observer.observe(getElement("pane"));
observer.observe(scroller);
