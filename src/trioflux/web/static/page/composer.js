// The message input, with its attach, send and stop buttons.

import { getElement, isComposing, setChildren, setText } from "./dom.js";

const hasTouchKeyboard = () => matchMedia("(pointer: coarse)").matches;

export class Composer {
  #input = getElement("message");
  #conversation = null;
  /** Whether the user has sent the draft, which waits for its uploads or the previous request. */
  #isSendRequested = false;

  constructor() {
    getElement("composer").onsubmit = (event) => {
      event.preventDefault();
      this.#isSendRequested = !this.#conversation.draft.isEmpty;
      this.render(this.#conversation);
    };
    getElement("stop").onclick = () => this.#stop();
    this.#input.oninput = () => {
      this.#isSendRequested = false;
      this.#conversation.draft.text = this.#input.value;
      this.#conversation.draft.save();
      this.#resizeInput();
      this.#conversation.dismissNotice();
    };
    this.#input.onkeydown = (event) => {
      if (event.key !== "Enter" || event.shiftKey || isComposing(event) || hasTouchKeyboard())
        return;
      event.preventDefault();
      getElement("composer").requestSubmit();
    };
    addEventListener("keydown", (event) => {
      if (event.key === "Escape" && !event.defaultPrevented && !isComposing(event)) this.#stop();
    });
    this.#listenForFiles();
  }

  /** Displays the draft of `conversation`, and the buttons that apply to it. */
  render(conversation) {
    if (conversation !== this.#conversation) this.#isSendRequested = false;
    this.#conversation = conversation;
    const { draft, isBusy, hasPendingRequest } = conversation;
    const hasFailedUpload = draft.attachments.some(({ hasFailed }) => hasFailed);
    const isReady = !hasPendingRequest && draft.attachments.every(({ id }) => id);
    if (this.#isSendRequested && (draft.isEmpty || hasFailedUpload)) this.#isSendRequested = false;
    if (this.#isSendRequested && isReady) {
      this.#isSendRequested = false;
      return conversation.sendDraft();
    }

    if (this.#input.value !== draft.text) {
      this.#input.value = draft.text;
      this.#resizeInput();
    }
    const hadFocus = getElement("composer").contains(document.activeElement);
    const chips = draft.attachments.map(({ element }) => element);
    setChildren(getElement("uploads"), chips);
    getElement("send").hidden = isBusy && draft.isEmpty;
    getElement("stop").hidden = !isBusy;
    this.#input.placeholder = isBusy ? "Add to your request" : "Write a message";
    const waitingText = this.#isSendRequested ? "Waiting to send…" : "";
    const failureText = "Remove the file that failed to upload before you send.";
    setText(getElement("composer-state"), hasFailedUpload ? failureText : waitingText);
    if (hadFocus && (document.activeElement.hidden || document.activeElement === document.body))
      this.focus();
  }

  /** Focuses the input, except on touch devices, where the keyboard would cover the response. */
  focus() {
    if (!hasTouchKeyboard()) this.#input.focus();
  }

  #stop() {
    this.#isSendRequested = false;
    this.#conversation.stop();
    this.render(this.#conversation);
  }

  #listenForFiles() {
    const addFiles = (files) => [...files].forEach((file) => this.#conversation.draft.addFile(file));
    const picker = getElement("file-picker");
    getElement("attach").onclick = () => picker.click();
    picker.onchange = () => {
      addFiles(picker.files);
      picker.value = "";
    };
    this.#input.onpaste = (event) => {
      // Office applications put an image of the copied text next to the text.
      const { files, types } = event.clipboardData;
      if (!files.length || (types.includes("text/plain") && types.includes("text/html"))) return;
      event.preventDefault();
      addFiles(files);
    };
    for (const type of ["dragover", "dragleave", "drop"]) {
      addEventListener(type, (event) => {
        if (!event.dataTransfer.types.includes("Files")) return;
        event.preventDefault();
        getElement("composer").classList.toggle("drop-target", type === "dragover");
        if (type === "drop") addFiles(event.dataTransfer.files);
      });
    }
  }

  #resizeInput() {
    this.#input.style.height = "auto";
    this.#input.style.height = `${this.#input.scrollHeight}px`;
  }
}
