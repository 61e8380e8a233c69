// The views of a session's turns, synchronized with its history.

import { messageFrames } from "../client.js";
import { createMessageView } from "./attachments.js";
import { cloneTemplate, createElement, setChildren } from "./dom.js";
import { isFailure, TurnView } from "./turn.js";

/** Groups `messages` by turn, up to `latestId`. The initial history gets synthetic turn ids. */
function groupByTurn(messages, latestId) {
  const groups = new Map();
  let id;
  for (const message of messages) {
    id = message.turn_id ?? (message.role === "user" || !id ? `initial ${message.id}` : id);
    // A turn's messages may be non-contiguous: text emitted during an approval follows the result.
    if (!groups.has(id)) {
      // A turn that began after the session was fetched is left for the next poll.
      if (message.turn_id && (groups.has(latestId) || !latestId)) continue;
      groups.set(id, []);
    }
    groups.get(id).push(message);
  }
  if (latestId && !groups.has(latestId)) groups.set(latestId, []);
  return groups;
}

/** Returns the message that began the turn of `messages`. A turn that a decision began has none. */
function findUserMessage(messages) {
  const first = messages.find(({ role }) => role !== "tool");
  return first?.role === "user" && !first.event_id ? first : undefined;
}

/** Adds the stored `messages` to `turn`. A steering message that was never read has no event id. */
function addMessages(turn, messages) {
  for (const message of messages) {
    if (message.role !== "user") for (const frame of messageFrames(message)) turn.add(frame);
    else if (message !== turn.userMessage) turn.add({ type: "message", payload: message });
  }
}

/** Ends `turn` as its `messages` say. It was an interrupt if a decision began the next turn. */
function endFromHistory(turn, messages, nextMessages = []) {
  const wasInterrupted = nextMessages.length > 0 && !findUserMessage(nextMessages);
  const ending =
    messages.findLast(({ reason }) => reason) ?? (wasInterrupted ? { reason: "interrupt" } : null);
  turn.end(ending ?? {});
  // A turn without output has no message for its reason, and no message has an error's text.
  turn.needsEnding = Boolean(messages[0].turn_id) && (!ending || isFailure(ending.reason));
}

export class Transcript {
  /** All turns in chronological order, including the superseded ones. */
  turns = [];
  /** The id of the latest turn, if it ended before it started and so is not rendered. */
  unstartedTurnId = null;
  /** The views of the steering messages that no turn has read yet, by message id. */
  steeringViews = new Map();
  #versionViews = new WeakMap(); // by the first of a sequence of superseded turns

  /** `actions` has `answerInterrupt`, `resend` and `showEarlier`. */
  constructor(actions) {
    [this.element, this.findChild] = cloneTemplate("transcript");
    this.turnActions = { ...actions, findTool: (id) => this.findTool(id) };
    this.findChild(".earlier").onclick = actions.showEarlier;
  }

  get last() {
    return this.turns.at(-1);
  }

  /**
   * Searches all turns, because the result of an approved call is in a later turn than the call.
   */
  findTool(id) {
    return this.turns.findLast(({ answer }) => answer.tools.has(id))?.answer.tools.get(id);
  }

  /** Returns `turn` and the later turns, except those that are superseded. */
  getTurnsFrom(turn) {
    return this.turns.slice(this.turns.indexOf(turn)).filter(({ isSuperseded }) => !isSuperseded);
  }

  beginTurn(id, userMessage, sentAt) {
    const turn = this.#appendTurn(new TurnView(id, userMessage, this.turnActions, sentAt));
    this.#renderTurns();
    return turn;
  }

  removeTurn(turn) {
    this.turns = this.turns.filter((other) => other !== turn);
    this.#renderTurns();
  }

  /** Displays a steering `message` after the turns, with the delivery state `text`. */
  showSteeringMessage(message, text) {
    if (!this.steeringViews.has(message.id)) {
      const view = createMessageView(message);
      view.append(createElement("div", { className: "delivery" }));
      this.steeringViews.set(message.id, this.element.appendChild(view));
    }
    this.steeringViews.get(message.id).lastChild.textContent = text;
  }

  removeSteeringMessage(id) {
    this.steeringViews.get(id)?.remove();
    this.steeringViews.delete(id);
  }

  /**
   * Renders the history, reusing the views that are up to date. Returns the user message of a
   * displayed turn that never started, if there is one.
   */
  load(session, messages, { hasEarlier, redraw }) {
    const groups = groupByTurn(messages, session.turn_id);
    const previousTurns = this.turns;
    const runningId = session.status === "running" && session.turn_id;
    const isUnstarted =
      !runningId &&
      session.ending?.type !== "interrupt" &&
      groups.get(session.turn_id)?.length === 0;
    this.unstartedTurnId = isUnstarted ? session.turn_id : null;
    groups.delete(this.unstartedTurnId);
    // The unstarted turn removed the card of the turn before it.
    if (isUnstarted && session.interrupt) redraw = true;
    const isUpToDate = (turn) => !redraw && !turn.isPartial && (turn.ended || turn.id === runningId);
    const reusableTurns = new Map(previousTurns.filter(isUpToDate).map((turn) => [turn.id, turn]));
    // Turns that precede the fetched range of messages stay on the page.
    const firstIndex = hasEarlier ? previousTurns.findIndex((turn) => groups.has(turn.id)) : 0;
    this.turns = previousTurns.slice(0, Math.max(firstIndex, 0)).filter(isUpToDate);
    const entries = [...groups];
    entries.forEach(([id, group], index) => {
      const userMessage = findUserMessage(group);
      const turn = reusableTurns.get(id) ?? new TurnView(id, userMessage, this.turnActions);
      this.#appendTurn(turn);
      turn.isSuperseded = Boolean((userMessage ?? group.at(-1))?.superseded);
      // The running turn is rendered from its stream instead.
      if (!reusableTurns.has(id) && id !== runningId) {
        turn.isPartial = hasEarlier && index === 0;
        addMessages(turn, group);
        if (id === session.turn_id) turn.add(session.ending);
        else if (isUnstarted && session.interrupt && index === entries.length - 1)
          turn.add({ type: "interrupt", payload: session.interrupt });
        else endFromHistory(turn, group, entries[index + 1]?.[1]);
      }
      for (const message of group) {
        // Decisions are stored only in messages, not in frames.
        const { decision, tool_call_id: callId, modified_args: args } = message;
        if (decision) this.findTool(callId)?.setDecision(decision, args);
        const isUnread = message.role === "user" && message.id !== turn.userMessage?.id;
        if (isUnread && turn.ended && !turn.answer.messageIds.has(message.id))
          turn.add({ type: "message", payload: message });
        this.removeSteeringMessage(message.id);
      }
    });
    this.#renderTurns();
    this.findChild(".earlier").hidden = !hasEarlier;
    return previousTurns.find((turn) => turn.id === this.unstartedTurnId)?.userMessage;
  }

  #appendTurn(turn) {
    this.last?.interruptCard?.remove();
    this.turns.push(turn);
    return turn;
  }

  /** Displays the turns, with each sequence of superseded ones collapsed. */
  #renderTurns() {
    const views = [];
    const turnsByVersion = new Map();
    this.turns.forEach((turn, index) => {
      if (!turn.isSuperseded) return views.push(turn.element);
      if (!this.turns[index - 1]?.isSuperseded) {
        if (!this.#versionViews.has(turn)) this.#versionViews.set(turn, cloneTemplate("version")[0]);
        views.push(this.#versionViews.get(turn));
        turnsByVersion.set(views.at(-1), []);
      }
      turnsByVersion.get(views.at(-1)).push(turn.element);
    });
    for (const [view, elements] of turnsByVersion) setChildren(view.lastElementChild, elements);
    setChildren(this.findChild(".turns"), views);
  }
}
