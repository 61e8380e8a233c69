// Streaming Markdown. Text is displayed immediately as plain text, then replaced by the server's
// HTML. Complete blocks are sent and rendered once; only the incomplete block is sent again.

import { classifyStreamError, withAbortTimeout } from "../client.js";
import { request } from "./api.js";
import { copyOnClick, createElement, createTextAppender, patchNodes } from "./dom.js";

const INITIAL_CHUNK_LENGTH = 16 * 1024;
const MAX_CHUNK_LENGTH = 128 * 1024; // the server's limit
const LINK_DEFINITION = /^ {0,3}\[[^\]\n]{1,200}\]: /m;

// Requests run one at a time, newest first, to leave the browser's connections available.
const renderJobs = [];
let isRendering = false;

async function enqueueRenderJob(job) {
  renderJobs.push(job);
  if (isRendering) return;
  isRendering = true;
  while (renderJobs.length) await renderJobs.pop()().catch(reportError);
  isRendering = false;
}

async function renderOnServer(text, final, signal) {
  const body = { text: text.toWellFormed(), final };
  return (await request({ method: "POST", path: "/markdown", body, signal })).json();
}

/**
 * The server escapes all HTML in the text, and the Content-Security-Policy blocks inline scripts.
 */
function parseHtml(html) {
  const { content } = createElement("template", { innerHTML: html });
  for (const code of content.querySelectorAll("pre > code")) {
    const [block, bar] = [
      createElement("div", { className: "code" }),
      createElement("div", { className: "bar" }),
    ];
    const button = createElement("button", { className: "copy quiet", textContent: "Copy" });
    bar.dataset.language = code.className.replace("language-", "");
    bar.append(button);
    copyOnClick(button, () => block.querySelector("code").textContent);
    code.parentNode.tabIndex = 0;
    code.parentNode.replaceWith(block);
    block.append(bar, code.parentNode);
  }
  for (const table of content.querySelectorAll("table")) table.tabIndex = 0; // it may scroll
  for (const box of content.querySelectorAll("input")) box.ariaLabel = "Done";
  return [...content.children];
}

function getLineOffset(text, line) {
  const lineBreaks = /\r\n?|\n/g;
  for (let index = 0; index < line; index += 1) if (!lineBreaks.exec(text)) return text.length;
  return lineBreaks.lastIndex;
}

export class Markdown {
  element = createElement("div", { className: "markdown", dir: "auto" });
  #settled = ""; // the text of the blocks that can no longer change
  #open = ""; // the text after them
  #openNodes = [];
  #draft = null;
  #appendToDraft = null;
  #chunkLength = INITIAL_CHUNK_LENGTH;
  #isFinished = false;
  #needsFullRender = false;
  #isBusy = false;
  #timer = null;

  constructor() {
    this.#showDraft("", "");
  }

  get text() {
    return this.#settled + this.#open;
  }

  append(text) {
    this.#open += text;
    this.#appendToDraft(text);
    this.#scheduleRender();
  }

  finish() {
    this.#isFinished = true;
    // A link definition applies to every block, so the whole text is rendered again.
    if (this.#settled && LINK_DEFINITION.test(this.text) && this.text.length <= MAX_CHUNK_LENGTH) {
      this.#needsFullRender = true;
    }
    this.#scheduleRender(0);
  }

  /** The delay grows with the open block's length, which keeps the cost per second constant. */
  #scheduleRender(delay) {
    if (this.#isBusy || (this.#timer && delay === undefined)) return;
    clearTimeout(this.#timer);
    this.#timer = setTimeout(
      () => {
        [this.#timer, this.#isBusy] = [null, true];
        enqueueRenderJob(() => this.#render());
      },
      delay ?? Math.max(120, this.#open.length / 16),
    );
  }

  async #render() {
    const isFullRender = this.#needsFullRender;
    const text = isFullRender ? this.text : this.#open.slice(0, this.#chunkLength);
    const hasBacklog = !isFullRender && text.length < this.#open.length;
    const final = this.#isFinished && !hasBacklog;
    let response;
    try {
      response = await withAbortTimeout((signal) => renderOnServer(text, final, signal));
    } catch (error) {
      // Text that the server rejects stays plain: `#isBusy` remains set.
      if (classifyStreamError(error).retryAfterMs === null && error.status !== 401) return;
      this.#isBusy = false;
      return this.#scheduleRender(3000);
    }

    this.#draft.remove();
    if (isFullRender) {
      [this.#settled, this.#open] = ["", text];
      this.#openNodes = [...this.element.children];
    }
    const settledLength = final ? text.length : getLineOffset(text, response.settled_lines);
    this.#settled += this.#open.slice(0, settledLength);
    this.#open = this.#open.slice(settledLength);
    const settledNodes = parseHtml(response.settled);
    const newNodes = [...settledNodes, ...(hasBacklog ? [] : parseHtml(response.open))];
    const nodes = patchNodes(this.element, this.#openNodes, newNodes);
    this.#openNodes = nodes.slice(settledNodes.length);
    const renderedText = hasBacklog ? "" : text.slice(settledLength);
    this.#showDraft(renderedText, this.#open.slice(renderedText.length));

    if (final && (isFullRender || !this.#needsFullRender)) return this.#draft.remove();
    // an oversized block stays plain
    if (hasBacklog && !settledLength && this.#chunkLength === MAX_CHUNK_LENGTH) return;
    if (hasBacklog)
      this.#chunkLength = settledLength ? INITIAL_CHUNK_LENGTH : this.#chunkLength * 2;
    this.#isBusy = false;
    if (hasBacklog || this.#isFinished) this.#scheduleRender(0);
    else if (this.#open.length > renderedText.length) this.#scheduleRender();
  }

  /** Inserts `unrenderedText` as plain text at its most likely final position. */
  #showDraft(renderedText, unrenderedText) {
    const inFence = (renderedText.match(/^[ >]*(```|~~~)/gm)?.length ?? 0) % 2 === 1;
    const trailingSpace = inFence ? "" : renderedText.slice(renderedText.trimEnd().length);
    const last = this.#openNodes.at(-1);
    const inner = [...(last?.querySelectorAll("p, li, td, th, pre > code") ?? [])].at(-1) ?? last;
    const continues = inner && !trailingSpace.includes("\n");
    const text = new Text((continues ? trailingSpace : "") + unrenderedText);
    this.#draft = createElement(continues ? "span" : "p", { className: "draft" });
    this.#draft.append(text);
    (continues ? inner : this.element).append(this.#draft);
    this.#appendToDraft = createTextAppender(text);
  }
}
