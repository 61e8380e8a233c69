// The connection status, and the error notice with its retry countdown.

import { getElement, setText } from "./dom.js";

const LABELS = {
  connected: "Connected",
  live: "Streaming",
  reconnecting: "Reconnecting",
  offline: "Offline",
};
let countdownTimer;

export function showStatus({ connection, notice }) {
  const state = navigator.onLine ? connection : "offline";
  getElement("connection").dataset.state = state;
  setText(getElement("connection"), LABELS[state]);

  getElement("notice").hidden = !notice;
  getElement("retry-now").hidden = !notice?.retryAt;
  getElement("dismiss").hidden = Boolean(notice?.isTransient);
  setText(getElement("notice-text"), notice?.message ?? "");
  const updateCountdown = () => {
    const seconds = Math.ceil((notice?.retryAt - Date.now()) / 1000);
    setText(
      getElement("countdown"),
      !notice?.retryAt ? "" : seconds > 0 ? `Retrying in ${seconds} s` : "Retrying…",
    );
  };
  updateCountdown();
  clearInterval(countdownTimer);
  if (notice?.retryAt) countdownTimer = setInterval(updateCountdown, 250);
}
