// The session list, which is a drawer on narrow screens.

import { withAbortTimeout } from "../client.js";
import { sessions } from "./api.js";
import { cloneTemplate, getElement, setChildren, setText } from "./dom.js";
import { describeError } from "./errors.js";

const PAGE_SIZE = 50;
const STATUS_LABELS = { running: "Answering", interrupted: "Waiting for you" };

export class Sidebar {
  #rows = new Map();
  #pageCount = 1;
  #currentId = null;
  #refreshCount = 0;

  constructor({ onDeleted }) {
    this.onDeleted = onDeleted;
    getElement("more-chats").onclick = () => {
      this.#pageCount += 1;
      this.refresh();
    };
    getElement("menu").onclick = () => this.setOpen(true);
    getElement("scrim").onclick = () => this.setOpen(false);
    getElement("sidebar").addEventListener("click", ({ target }) => {
      getElement("sidebar-problem").textContent = "";
      if (target.closest("a")) this.setOpen(false);
    });
    document.addEventListener("keydown", (event) => {
      if (event.key !== "Escape" || !document.body.classList.contains("drawer-open")) return;
      event.preventDefault();
      this.setOpen(false);
    });
  }

  setOpen(open) {
    if (document.body.classList.contains("drawer-open") === open) return;
    document.body.classList.toggle("drawer-open", open);
    document.querySelector("main").inert = open;
    getElement("menu").ariaExpanded = String(open);
    getElement(open ? "new-chat" : "menu").focus();
  }

  select(id) {
    this.#currentId = id;
    for (const [rowId, row] of this.#rows) {
      row.firstElementChild.ariaCurrent = rowId === id ? "page" : null;
    }
  }

  async refresh() {
    const refreshNumber = (this.#refreshCount += 1);
    const sessionList = [];
    let cursor;
    try {
      for (let page = 0; page < this.#pageCount && cursor !== null; page += 1) {
        const response = await withAbortTimeout((signal) =>
          sessions.list({ limit: PAGE_SIZE, cursor, order: "updated", signal }),
        );
        sessionList.push(...response.sessions);
        cursor = response.next_cursor;
      }
    } catch {
      return; // the conversation displays the error, and the next refresh retries
    }
    if (refreshNumber !== this.#refreshCount) return;
    getElement("more-chats").hidden = !cursor;
    this.#renderRows(sessionList);
  }

  async #deleteSession(id) {
    try {
      await withAbortTimeout((signal) => sessions.delete(id, signal));
    } catch (error) {
      if (error.status !== 404) {
        const message = `The chat was not deleted. ${describeError(error)}`;
        getElement("sidebar-problem").textContent = message;
        return;
      }
    }
    getElement("new-chat").focus();
    this.onDeleted(id);
  }

  #renderRows(sessionList) {
    this.#rows = new Map(sessionList.map((session) => [session.id, this.#updateRow(session)]));
    setChildren(getElement("chats"), [...this.#rows.values()]);
    this.select(this.#currentId);
  }

  #updateRow({ id, title, status }) {
    const row = this.#rows.get(id) ?? cloneTemplate("chat")[0];
    const [link, button] = row.children;
    const name = title || "Untitled chat";
    setText(link, name);
    link.href = `#${encodeURIComponent(id)}`;
    link.title = STATUS_LABELS[status] ?? "";
    link.dataset.status = status;
    button.ariaLabel = `Delete ${name}`;
    button.onclick = () => confirm(`Delete “${name}”?`) && this.#deleteSession(id);
    return row;
  }
}
