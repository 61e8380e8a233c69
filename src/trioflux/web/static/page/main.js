// The page's entry point. The URL fragment is the id of the displayed session.

import { withAbortTimeout } from "../client.js";
import "./activation.js";
import { sessions } from "./api.js";
import { Composer } from "./composer.js";
import { Conversation } from "./conversation.js";
import { announce, getElement, openInlineForm, setText } from "./dom.js";
import { describeError } from "./errors.js";
import { scrollToEnd } from "./scroll.js";
import { Sidebar } from "./sidebar.js";
import { showStatus } from "./status.js";
import { writeItem } from "./storage.js";
import { broadcast, onBroadcast } from "./tabs.js";

const LIST_POLL_INTERVAL_MS = 15_000;
const activeConversations = new Set();
let current = null;

const composer = new Composer();
const sidebar = new Sidebar({ onDeleted });
const getSessionIdFromUrl = () =>
  new URLSearchParams(`id=${location.hash.slice(1)}`).get("id") || null;

function renderPage() {
  const title = current.title || current.transcript.turns[0]?.userMessage?.content.slice(0, 80);
  setText(getElement("title"), title || "New chat");
  document.title = title ? `${title} · trioflux` : "trioflux";
  getElement("welcome").hidden = Boolean(current.id || current.transcript.last);
  getElement("rename").hidden = !current.id;
  composer.render(current);
  sidebar.select(current.id);
  showStatus(current);
}

function notifySessionChanged(id) {
  sidebar.refresh();
  broadcast(id);
}

function startConversation(id) {
  const conversation = new Conversation(id);
  const listenWhileCurrent = (type, listener) =>
    conversation.addEventListener(
      type,
      ({ detail }) => conversation === current && listener(detail),
    );
  listenWhileCurrent("change", renderPage);
  listenWhileCurrent("created", (createdId) =>
    history.replaceState(null, "", `#${encodeURIComponent(createdId)}`),
  );
  listenWhileCurrent("answered", announce);
  listenWhileCurrent("posted", () => {
    scrollToEnd();
    composer.focus();
  });
  listenWhileCurrent("gone", () => {
    const { text: content, attachmentIds } = conversation.draft;
    conversation.draft.clear();
    startNewConversation("That chat no longer exists.");
    current.draft.restoreMessage({ content, attachment_ids: attachmentIds });
  });
  conversation.addEventListener("turn", () => notifySessionChanged(conversation.id));
  activeConversations.add(conversation);
  conversation.run().finally(() => activeConversations.delete(conversation));
  return conversation;
}

function showSessionFromUrl() {
  const id = getSessionIdFromUrl();
  current?.setVisible(false);
  current = [...activeConversations].find((other) => other.id === id && other.isBusy);
  if (current) current.setVisible(true);
  else current = startConversation(id);
  document.querySelector("header .cancel")?.click();
  getElement("pane").replaceChildren(current.transcript.element);
  renderPage();
  scrollToEnd();
  composer.focus();
}

function startNewConversation(message) {
  history.replaceState(null, "", location.pathname);
  showSessionFromUrl();
  if (message) current.showNotice(message);
  sidebar.refresh();
}

async function renameSession(title) {
  const conversation = current;
  try {
    const update = (signal) => sessions.update(conversation.id, { title }, signal);
    conversation.title = (await withAbortTimeout(update)).title;
  } catch (error) {
    throw new Error(describeError(error), { cause: error });
  }
  renderPage();
  notifySessionChanged(conversation.id);
}

function onDeleted(id) {
  for (const name of ["draft", "send", "stop"]) writeItem(`${name} ${id}`, null);
  if (id === current.id) current.draft.clear();
  if (id === current.id) startNewConversation();
  notifySessionChanged(id);
}

function refreshViews(id = current.id) {
  if (id === current.id) current.refresh();
  if (!document.hidden) sidebar.refresh();
}

addEventListener("hashchange", showSessionFromUrl);
addEventListener("offline", renderPage);
addEventListener("online", () => {
  if (current.notice?.retryAt) current.retryNow();
  renderPage();
  refreshViews();
});
document.addEventListener("visibilitychange", () => refreshViews());
onBroadcast(refreshViews);
setInterval(() => document.hidden || sidebar.refresh(), LIST_POLL_INTERVAL_MS);
getElement("retry-now").onclick = () => current.retryNow();
getElement("dismiss").onclick = () => {
  current.dismissNotice();
  composer.focus();
};
getElement("rename").onclick = () =>
  openInlineForm(getElement("heading"), {
    label: "Chat name",
    submitLabel: "Save",
    value: getElement("title").textContent,
    onSubmit: renameSession,
  });

showSessionFromUrl();
sidebar.refresh();
