// The view of the non-terminal frames of an agent or a sub-agent.

import { createMessageView } from "./attachments.js";
import { cloneTemplate, createElement, createTextAppender, formatTruncated } from "./dom.js";
import { Markdown } from "./markdown.js";
import { ToolView } from "./tools.js";

export class Answer {
  element = createElement("div", { className: "answer" });
  tools = new Map();
  messageIds = new Set();
  #dataViews = new Map();
  #sourceUrls = new Set();
  #sourceList = null;
  #markdownViews = [];
  #currentBlock = null; // the content or reasoning block that receives new frames

  /** `findTool(id)` returns the view of a call, which may be in an earlier turn. */
  constructor(findTool = (id) => this.tools.get(id)) {
    this.findTool = findTool;
  }

  get text() {
    return this.#markdownViews.map((markdown) => markdown.text).join("\n\n");
  }

  add({ type, payload }) {
    if (type === "content" || type === "reasoning") {
      if (this.#currentBlock?.type !== type) this.#startBlock(type);
      this.#currentBlock.append(payload);
    } else if (type === "turn.tool_call") {
      this.endBlock();
      this.tools.set(payload.id, new ToolView(payload));
      this.#appendView(this.tools.get(payload.id).element);
    } else if (type === "turn.tool_result") {
      this.findTool(payload.id)?.setResult(payload);
    } else if (type === "message") {
      this.endBlock();
      this.messageIds.add(payload.id);
      this.#appendView(createMessageView(payload));
    } else if (type === "subagent") {
      const tool = this.findTool(payload.call_id);
      if (tool && !tool.subagent) tool.setSubagent(new Answer());
      tool?.subagent.add(payload);
    } else if (type === "data") {
      this.#showData(payload);
    } else if (type === "source") {
      this.#showSource(payload);
    } else if (type === "done" || type === "error" || type === "interrupt") {
      this.endBlock();
    }
  }

  endBlock() {
    this.#currentBlock?.markdown?.finish();
    this.#currentBlock = null;
  }

  /** Appends `view`, but before the sources, which stay last. */
  #appendView(view) {
    this.element.insertBefore(view, this.#sourceList);
  }

  #startBlock(type) {
    this.endBlock();
    if (type === "content") {
      const markdown = new Markdown();
      this.#markdownViews.push(markdown);
      this.#currentBlock = { type, markdown, append: (text) => markdown.append(text) };
      this.#appendView(markdown.element);
    } else {
      const [element, findChild] = cloneTemplate("reasoning");
      const append = createTextAppender(findChild("p").appendChild(new Text()));
      this.#currentBlock = { type, append };
      this.#appendView(element);
    }
  }

  #showData({ name, id, value }) {
    const key = id == null ? Symbol() : JSON.stringify([name, id]);
    if (!this.#dataViews.has(key)) {
      this.#dataViews.set(key, cloneTemplate("data")[0]);
      this.#appendView(this.#dataViews.get(key));
    }
    const view = this.#dataViews.get(key);
    view.querySelector(".name").textContent = name;
    view.querySelector("pre").textContent = formatTruncated(value);
  }

  #showSource({ url, title }) {
    if (this.#sourceUrls.has(url)) return;
    this.#sourceUrls.add(url);
    this.#sourceList ??= this.element.appendChild(cloneTemplate("sources")[0]);
    const [item, findChild] = cloneTemplate("source");
    findChild("a").textContent = title || url;
    // Any other scheme, such as `javascript:`, stays text.
    if (/^https?:\/\//i.test(url)) findChild("a").href = url;
    findChild("small").textContent = title ? findChild("a").hostname : "";
    this.#sourceList.append(item);
  }
}
