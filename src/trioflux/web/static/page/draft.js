// The text and files that the user has prepared for one session. It survives a reload.

import { Attachment } from "./attachments.js";
import { readItem, writeItem } from "./storage.js";

/** Emits `change` when anything but the user's typing changes it. */
export class Draft extends EventTarget {
  text = "";
  attachments = [];
  #restoredMessage = null;
  #sessionId;

  /** `sessionId` is null for a session that does not exist yet. */
  constructor(sessionId) {
    super();
    this.#sessionId = sessionId;
    const saved = readItem(`draft ${sessionId}`);
    if (!saved) return;
    [this.text, this.#restoredMessage] = [saved.text, saved.restoredMessage];
    for (const id of saved.attachmentIds) this.#addAttachment().load(id);
  }

  get attachmentIds() {
    return this.attachments.map(({ id }) => id).filter(Boolean);
  }

  get isEmpty() {
    return !this.text.trim() && !this.attachments.length;
  }

  setSessionId(sessionId) {
    writeItem(`draft ${this.#sessionId}`, null);
    this.#sessionId = sessionId;
    this.save();
  }

  save() {
    const { text, attachmentIds } = this;
    const saved = { text, attachmentIds, restoredMessage: this.#restoredMessage };
    writeItem(`draft ${this.#sessionId}`, this.isEmpty ? null : saved);
  }

  async addFile(file) {
    const upload = this.#addAttachment().upload(file);
    this.#commitChange();
    await upload;
    this.#commitChange();
  }

  clear() {
    [this.text, this.attachments, this.#restoredMessage] = ["", [], null];
    this.#commitChange();
  }

  /** Puts back a `message` that the server refused, or whose request was cancelled. */
  restoreMessage(message) {
    this.#restoredMessage = message;
    this.text = [message.content, this.text].filter(Boolean).join("\n\n");
    for (const id of message.attachment_ids ?? []) this.#addAttachment().load(id);
    this.#commitChange();
  }

  /** Removes the restored message if it reached the server after all, and so is in `messages`. */
  removeDeliveredMessage(messages) {
    const message = this.#restoredMessage;
    if (!message || !messages.some(({ id }) => id === message.id)) return;
    this.#restoredMessage = null;
    if (this.text.startsWith(message.content))
      this.text = this.text.slice(message.content.length).trimStart();
    this.attachments = this.attachments.filter(({ id }) => !message.attachment_ids?.includes(id));
    this.#commitChange();
  }

  #addAttachment() {
    const attachment = new Attachment(() => {
      this.attachments = this.attachments.filter((other) => other !== attachment);
      this.#commitChange();
    });
    this.attachments.push(attachment);
    return attachment;
  }

  #commitChange() {
    this.save();
    this.dispatchEvent(new Event("change"));
  }
}
