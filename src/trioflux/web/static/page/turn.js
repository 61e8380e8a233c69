// The view of one turn: the user message and the response frames.

import { Answer } from "./answer.js";
import { createMessageView } from "./attachments.js";
import { cloneTemplate, copyOnClick, createElement, openInlineForm } from "./dom.js";
import { createInterruptCard } from "./interrupts.js";

const REASON_LABELS = {
  stopped: "Stopped",
  length: "Truncated at the model's output limit",
  abandoned: "Stopped because no client was connected",
};
const ERROR_MESSAGES = {
  server_lost: "The server stopped unexpectedly before the answer was finished.",
  server_shutdown: "The server shut down before the answer was finished.",
  store_error: "The server could not save the answer.",
  wall_clock: "The answer exceeded the time limit.",
  turn_too_large: "The answer exceeded the size limit.",
  upstream_error: "The model failed.",
};

function formatUsage(usage) {
  const counts = [
    [usage?.input_tokens, "in"],
    [usage?.output_tokens, "out"],
  ]
    .filter(([count]) => count != null)
    .map(([count, direction]) => `${count.toLocaleString()} ${direction}`);
  return counts.length && `${usage.complete ? "" : "at least "}${counts.join(", ")} tokens`;
}

/** Returns whether a turn that ended for `reason` has failed. */
export const isFailure = (reason) =>
  reason !== "complete" && reason !== "interrupt" && !REASON_LABELS[reason];

export class TurnView {
  cursor = null;
  ended = false;
  /** Whether a stop was requested. More frames may still arrive. */
  stopping = false;
  /** Whether a retry or an edit has replaced this turn. */
  isSuperseded = false;
  /** Whether the history lacks this turn's terminal frame, which has to be fetched. */
  needsEnding = false;
  /** Whether the first messages of this turn may precede the fetched range of the history. */
  isPartial = false;
  interruptCard = null;
  #firstTokenMs = null;

  /** `actions` has `findTool`, and the `answerInterrupt` and `resend` of `Conversation`. */
  constructor(id, userMessage, actions, sentAt = null) {
    Object.assign(this, { id, userMessage, actions, sentAt });
    [this.element, this.findChild] = cloneTemplate("turn");
    this.element.ariaBusy = "true";
    this.answer = new Answer(actions.findTool);
    this.findChild(".answer").replaceWith(this.answer.element);
    this.findChild(":scope > .meta .retry").onclick = () => actions.resend();
    copyOnClick(this.findChild(":scope > .meta .copy"), () => this.answer.text);
    if (userMessage) this.#showUserMessage();
  }

  get hasOutput() {
    return this.answer.element.hasChildNodes();
  }

  /** The text announced to screen readers when the turn ends. */
  get summary() {
    const plainText = this.answer.text.slice(0, 4000).replace(/[*`#|]/g, "");
    const statusElement =
      this.interruptCard?.firstElementChild ?? this.findChild(":scope > .problem");
    return [plainText, statusElement.textContent, REASON_LABELS[this.element.dataset.ending]]
      .join(" ")
      .trim();
  }

  add(frame) {
    const { type, event_id, payload } = frame;
    this.cursor = event_id ?? this.cursor;
    if (this.sentAt !== null && (type === "content" || type === "reasoning"))
      this.#firstTokenMs ??= performance.now() - this.sentAt;
    if (type === "interrupt") {
      this.end({ reason: type });
      this.#showInterruptCard(payload);
    } else if (type === "done") {
      this.end(payload);
    } else if (type === "error") {
      this.end({ reason: payload.code, message: payload.message, usage: payload.usage });
    } else {
      this.answer.add(frame);
    }
  }

  /** Displays `text` under the user's message, until the server has accepted that. */
  setDeliveryState(text) {
    this.findChild(".delivery").textContent = text;
  }

  setStopping(stopping) {
    this.stopping = stopping;
    if (this.ended) return;
    this.findChild(":scope > .meta").hidden = !stopping;
    this.findChild(".facts").textContent = stopping ? "Stopping…" : "";
  }

  end(ending) {
    this.ended = true;
    this.answer.endBlock();
    this.showEnding(ending);
  }

  showEnding({ reason = "complete", usage, message }) {
    this.element.ariaBusy = "false";
    this.element.dataset.ending = reason;
    this.findChild(":scope > .meta").hidden = reason === "interrupt";
    const failed = isFailure(reason);
    const errorElement = this.findChild(":scope > .problem");
    errorElement.textContent = failed ? (ERROR_MESSAGES[reason] ?? "The agent failed.") : "";
    if (failed && message)
      errorElement.append(" ", createElement("small", { textContent: message }));
    const firstToken =
      this.#firstTokenMs !== null && `first token in ${Math.round(this.#firstTokenMs)} ms`;
    const isEmpty = reason === "complete" && this.userMessage && !this.hasOutput;
    const details = [REASON_LABELS[reason], isEmpty && "No answer", firstToken, formatUsage(usage)];
    this.findChild(".facts").textContent = details.filter(Boolean).join(" · ");
  }

  #showUserMessage() {
    const view = createMessageView(this.userMessage);
    const [editButton] = cloneTemplate("edit-message");
    editButton.onclick = () =>
      openInlineForm(view, {
        label: "Edited message",
        submitLabel: "Send again",
        value: this.userMessage.content,
        isMultiline: true,
        onSubmit: (content) => this.actions.resend(this, content),
      });
    view.querySelector(".bubble").prepend(editButton);
    this.element.prepend(view);
  }

  #showInterruptCard(interrupt) {
    const [outerId, ...innerIds] = [...(interrupt.subagent_call_ids ?? []), interrupt.tool_call.id];
    const tools = [this.actions.findTool(outerId)];
    for (const id of innerIds) tools.push(tools.at(-1)?.subagent?.findTool(id));
    for (const tool of tools) tool?.setState(interrupt.kind ?? "approval");
    const onAccepted = ({ decision, modifiedArgs }) =>
      tools.forEach((tool, index) => {
        if (index === tools.length - 1) tool?.setDecision(decision, modifiedArgs);
        else tool?.setDecision(decision === "approve" ? decision : undefined);
      });
    this.interruptCard = createInterruptCard(interrupt, (answer) =>
      this.actions.answerInterrupt(interrupt, answer, () => onAccepted(answer)),
    );
    this.answer.element.after(this.interruptCard);
  }
}
