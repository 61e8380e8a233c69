// One session, synchronized with the server by one loop. Each step sends the pending request, reads
// the running turn, or polls for a new turn. A user action aborts the current step.

import { classifyStreamError, newTurnId, withAbortTimeout } from "../client.js";
import { sessions } from "./api.js";
import { Draft } from "./draft.js";
import { describeError } from "./errors.js";
import { preserveScrollPosition } from "./scroll.js";
import { readItem, writeItem } from "./storage.js";
import { onSlotLost, acquireStreamSlot } from "./tabs.js";
import { Transcript } from "./transcript.js";

const HISTORY_PAGE_SIZE = 200;
const POLL_DURATION_MS = 150;
const POLL_INTERVAL_MS = 500;
const getIdlePollIntervalMs = () => (document.hidden ? 10_000 : 2000);

function sleep(ms, signal) {
  return new Promise((resolve) => {
    setTimeout(resolve, ms);
    signal.addEventListener("abort", resolve);
    if (signal.aborted) resolve();
  });
}

/**
 * Events: `change` (a public field changed), `created` (detail: the session id), `posted` (the user
 * submitted a request), `turn` (a turn began or ended), `answered` (detail: a summary) and `gone`
 * (the session was deleted).
 */
export class Conversation extends EventTarget {
  /** "connected", "live" or "reconnecting". */
  connection = "connected";
  /** `{ message, retryAt, isTransient }`. A transient notice ends when a request succeeds. */
  notice = null;
  title = "";
  /** A hidden conversation keeps reading until its turn ends, so that it is not abandoned. */
  isVisible = true;
  transcript = new Transcript({
    answerInterrupt: (...answerArgs) => this.#answerInterrupt(...answerArgs),
    resend: (turn, content) => this.#resendMessage(turn, content),
    showEarlier: () => this.#showEarlier(),
  });
  #pendingRequest = null; // a message or decision that the server has not accepted yet
  #savedSend;
  #savedStop;
  #stepController = new AbortController();
  #isReading = false;
  #isStale = true;
  #redraw = false;
  #messageLimit = HISTORY_PAGE_SIZE;

  /** If `id` is null, the session is created when the first message is sent. */
  constructor(id) {
    super();
    this.id = id;
    this.draft = new Draft(id);
    this.draft.addEventListener("change", () => this.#emitEvent("change"));
    [this.#savedSend, this.#savedStop] = [readItem(`send ${id}`), readItem(`stop ${id}`)];
    if (!id) this.#repeatSavedRequests([]);
  }

  get hasPendingRequest() {
    return Boolean(this.#pendingRequest || this.#savedSend);
  }

  get isBusy() {
    const turn = this.transcript.last;
    return Boolean(this.#pendingRequest || (turn && !turn.ended && !turn.stopping));
  }

  async run() {
    while (this.isVisible || this.isBusy) {
      const { signal } = (this.#stepController = new AbortController());
      try {
        if (this.#pendingRequest) await this.#sendPendingRequest(this.#pendingRequest, signal);
        else if (this.id) await this.#pollSession(signal);
        else await sleep(60_000, signal);
      } catch (error) {
        if (!signal.aborted) await this.#handleError(error, signal);
      }
    }
  }

  setVisible(isVisible) {
    this.isVisible = isVisible;
    this.#stepController.abort();
  }

  /** Polls the server now, unless a stream is open or a request is pending. */
  refresh() {
    if (!this.#isReading && !this.#pendingRequest) this.#stepController.abort();
  }

  retryNow() {
    this.#stepController.abort();
  }

  /** Sends the draft. During a turn, it steers that turn. */
  sendDraft() {
    const { text: content, attachmentIds } = this.draft;
    const message = { id: newTurnId(), content, attachment_ids: attachmentIds };
    const send = { turnId: newTurnId(), message };
    if (this.isBusy) this.#sendSteeringMessage(send);
    else this.#sendMessage(send);
    this.draft.clear();
  }

  stop() {
    if (!this.isBusy) return;
    const pendingRequest = this.#pendingRequest;
    this.notice = null;
    if (pendingRequest) this.#cancelPendingRequest();
    if (pendingRequest?.mayHaveArrived && this.id) this.#stopTurn(pendingRequest.turnId);
    // A cancelled steering message leaves the turn running.
    if (this.isBusy) this.#stopTurn(this.transcript.last.id);
    this.#emitEvent("change");
  }

  dismissNotice() {
    if (!this.notice?.isTransient) this.notice = null;
    this.#emitEvent("change");
  }

  async #stopTurn(turnId) {
    const turn = this.transcript.turns.find(({ id }) => id === turnId);
    turn?.setStopping(true);
    writeItem(`stop ${this.id}`, turnId);
    try {
      const { stopped } = await sessions.stop(this.id, turnId);
      if (stopped && turn && !turn.ended) turn.showEnding({ reason: "stopped" });
      writeItem(`stop ${this.id}`, null);
      this.refresh();
    } catch (error) {
      turn?.setStopping(false);
      // A reload also fails the request, and then has to repeat it.
      if (error.status) writeItem(`stop ${this.id}`, null);
      this.showNotice(`The stop request failed. ${describeError(error)}`);
    }
  }

  #openMessageStream({ turnId, message, rewindTo }, signal, options) {
    const sendOptions = { ...options, turnId, rewindTo, messageId: message.id };
    const attachmentIds = message.attachment_ids?.length ? message.attachment_ids : null;
    return sessions.stream(this.id, message.content, attachmentIds, null, signal, sendOptions);
  }

  #sendMessage(send) {
    const { turnId, message, rewindTo, isRetry } = send;
    // Reload the history after a partly read stopped turn, or an implicitly rejected approval.
    const { last, turns } = this.transcript;
    if (last && (!last.ended || last.interruptCard)) this.#isStale = true;
    const rewoundTurn = rewindTo && turns.find(({ userMessage }) => userMessage?.id === rewindTo);
    const supersededTurns = rewoundTurn ? this.transcript.getTurnsFrom(rewoundTurn) : [];
    for (const turn of supersededTurns) turn.isSuperseded = true;
    const turn = this.transcript.beginTurn(turnId, message, performance.now());
    turn.setDeliveryState("Sending…");
    this.#enqueueRequest({
      turnId,
      send,
      open: (signal, options) => this.#openMessageStream(send, signal, options),
      onDelayed: () => turn.setDeliveryState("Not sent yet"),
      accept: () => {
        turn.setDeliveryState("");
        return turn;
      },
      undo: () => {
        for (const supersededTurn of supersededTurns) supersededTurn.isSuperseded = false;
        this.transcript.removeTurn(turn);
        this.#redraw ||= Boolean(last?.interruptCard); // restores the card that the message removed
        if (!isRetry) this.draft.restoreMessage(message);
      },
    });
  }

  /** The response is closed once it has opened, because the polling step reads the same turn. */
  #sendSteeringMessage(send) {
    const { turnId, message } = send;
    const showState = (text) => this.transcript.showSteeringMessage(message, text);
    showState("Sending…");
    this.#enqueueRequest({
      turnId,
      send,
      open: (signal, options) =>
        this.#openMessageStream(send, signal, { ...options, ifBusy: "steer" }),
      onDelayed: () => showState("Not sent yet"),
      accept: () => {
        showState("Sent. The agent reads it at its next step.");
        return null;
      },
      undo: () => {
        this.transcript.removeSteeringMessage(message.id);
        this.draft.restoreMessage(message);
      },
    });
  }

  /** Repeats the send and the stop that a reload interrupted. Their ids make that safe. */
  #repeatSavedRequests(messages) {
    const [send, stoppedTurnId] = [this.#savedSend, this.#savedStop];
    this.#savedSend = this.#savedStop = null;
    if (stoppedTurnId) this.#stopTurn(stoppedTurnId);
    if (!send) return;
    if (messages.some(({ id }) => id === send.message.id)) writeItem(`send ${this.id}`, null);
    else if (this.isBusy && !send.rewindTo) this.#sendSteeringMessage(send);
    else this.#sendMessage(send);
  }

  #answerInterrupt({ interrupt_id: interruptId }, answer, onAccepted) {
    const card = this.transcript.last.interruptCard;
    const errorElement = card.querySelector(":scope > .problem");
    // With the default id, the stop of a cancelled decision would also end the next decision.
    const [turnId, sentAt] = [newTurnId(), performance.now()];
    const { decision, modifiedArgs, reason } = answer;
    const openStream = (signal, options) =>
      decision
        ? sessions.resumeStream(this.id, interruptId, decision, modifiedArgs, signal, options)
        : sessions.submitResult(this.id, interruptId, answer, signal, options);
    [card.disabled, errorElement.textContent] = [true, ""];
    this.#enqueueRequest({
      turnId,
      open: (signal, options) =>
        withAbortTimeout(openStream(signal, { ...options, turnId, reason })),
      accept: () => {
        onAccepted();
        return this.transcript.beginTurn(turnId, null, sentAt);
      },
      undo: () => (card.disabled = false),
      showError: (message) => (errorElement.textContent = message),
    });
  }

  /**
   * Sends the user message of `turn` again, by default the last one, or sends `content` in its
   * place. Returns false if the user declines to repeat a tool call.
   */
  #resendMessage(turn, content) {
    turn ??= this.transcript.turns.findLast((turn) => turn.userMessage && !turn.isSuperseded);
    if (this.isBusy && content) throw new Error("Stop the answer first, or wait until it ends.");
    if (!turn || this.isBusy) return false;
    const toolNames = this.transcript
      .getTurnsFrom(turn)
      .flatMap(({ answer }) => [...answer.tools.values()])
      .filter((tool) => tool.isUnsafeToRepeat)
      .map(({ name }) => name);
    const question =
      `This answer may already have run ${[...new Set(toolNames)].join(", ")}. ` +
      "A new answer does not undo that, and may run it again. Continue?";
    if (toolNames.length && !confirm(question)) return false;
    const { id: rewindTo, attachment_ids, content: oldContent } = turn.userMessage;
    const message = { id: newTurnId(), content: content ?? oldContent, attachment_ids };
    this.#sendMessage({ turnId: newTurnId(), message, rewindTo, isRetry: content === undefined });
    return true;
  }

  #showEarlier() {
    this.#messageLimit *= 2;
    this.#isStale = true;
    this.#stepController.abort();
  }

  #setPendingRequest(pendingRequest) {
    this.#pendingRequest = pendingRequest;
    writeItem(`send ${this.id}`, pendingRequest?.send ?? null);
  }

  #enqueueRequest(pendingRequest) {
    this.#setPendingRequest(pendingRequest);
    this.notice = null;
    this.#stepController.abort();
    this.#emitEvent("change");
    this.#emitEvent("posted");
  }

  #cancelPendingRequest() {
    const { undo } = this.#pendingRequest;
    this.#setPendingRequest(null);
    [this.notice, this.#isStale] = [null, true];
    undo();
    this.#stepController.abort();
  }

  async #sendPendingRequest(pendingRequest, signal) {
    if (!this.id) {
      this.id = (
        await withAbortTimeout((timeoutSignal) => sessions.create(timeoutSignal), signal)
      ).id;
      writeItem("send null", null);
      this.#setPendingRequest(this.#pendingRequest);
      this.draft.setSessionId(this.id);
      this.#emitEvent("created", this.id);
    }
    // The SDK repeats the request as soon as the browser is online.
    const markSent = () => (pendingRequest.mayHaveArrived ||= navigator.onLine);
    addEventListener("online", markSent, { signal });
    markSent();
    let turn;
    await this.#readStream(pendingRequest.open, signal, () => {
      if (turn !== undefined) return turn;
      removeEventListener("online", markSent);
      this.#setPendingRequest(null);
      turn = pendingRequest.accept();
      this.#emitEvent("turn");
      return turn;
    });
  }

  async #pollSession(signal) {
    const session = await withAbortTimeout(
      (timeoutSignal) => sessions.get(this.id, timeoutSignal),
      signal,
    );
    this.title = session.title ?? "";
    const { last, unstartedTurnId } = this.transcript;
    const isNew = session.turn_id && ![last?.id, unstartedTurnId].includes(session.turn_id);
    if (this.#isStale || isNew) await this.#loadHistory(session, signal);
    this.#setConnection("connected");

    const turn = this.transcript.last;
    if (!turn || turn.ended) {
      // A steering message that the turn did not read is about to start the next one.
      const isTurnExpected = this.transcript.steeringViews.size > 0 && !session.interrupt;
      this.#isStale ||= isTurnExpected;
      return sleep(isTurnExpected ? POLL_INTERVAL_MS : getIdlePollIntervalMs(), signal);
    }
    const open = (timeoutSignal, options) =>
      sessions.reconnect(this.id, turn.cursor, timeoutSignal, options);
    const readToEnd = session.status !== "running";
    await this.#readStream(
      open,
      signal,
      (turnId) => (turnId ?? turn.id) === turn.id && turn,
      readToEnd,
    );
  }

  async #loadHistory(session, signal) {
    const last = this.#messageLimit;
    const fetchMessages = (timeoutSignal) =>
      sessions.messages(this.id, { last, superseded: true, signal: timeoutSignal });
    const { messages } = await withAbortTimeout(fetchMessages, signal, 120_000);
    signal.throwIfAborted();
    const hasEarlier = messages.length >= last;
    const anchor = this.transcript.turns.find((turn) => !turn.isPartial && !turn.isSuperseded);
    const unsentMessage = preserveScrollPosition(anchor?.element, () =>
      this.transcript.load(session, messages, { hasEarlier, redraw: this.#redraw }),
    );
    this.#isStale = this.#redraw = false;
    this.draft.removeDeliveredMessage(messages);
    if (unsentMessage) this.draft.restoreMessage(unsentMessage);
    this.#loadEndings();
    this.#repeatSavedRequests(messages);
    signal.throwIfAborted();
  }

  async #loadEndings() {
    for (const turn of this.transcript.turns.toReversed()) {
      if (!turn.needsEnding) continue;
      turn.needsEnding = false;
      try {
        const { ending } = await withAbortTimeout((signal) =>
          sessions.turn(this.id, { turnId: turn.id, signal }),
        );
        if (ending?.type === "interrupt") turn.end({ reason: "interrupt" });
        else if (ending) turn.add(ending);
      } catch (error) {
        if (error.status === 404) continue;
        turn.needsEnding = this.#isStale = true; // the next poll retries
        return;
      }
    }
  }

  /** Reads a stream into `getView(turnId)`: to its end, or for POLL_DURATION_MS without a slot. */
  async #readStream(open, signal, getView, readToEnd = false) {
    const readController = new AbortController();
    const disconnect = () => readController.abort();
    signal.addEventListener("abort", disconnect);
    let turn;
    this.#isReading = true;
    try {
      const keepsConnection =
        readToEnd || (this.isVisible && (await acquireStreamSlot(readController.signal)));
      signal.throwIfAborted();
      onSlotLost(disconnect, readController.signal);
      const onState = ({ state, turnId, error }) => {
        if (state === "open") turn = getView(turnId);
        if (state === "open" && turn === null) this.#stepController.abort();
        if (state === "open" && !keepsConnection) setTimeout(disconnect, POLL_DURATION_MS);
        // The first reconnection is immediate, so only a second failure is worth a notice.
        if (state === "reconnecting" && this.connection === state) {
          this.#pendingRequest?.onDelayed?.();
          this.showNotice(`${describeError(error)} Retrying…`, { isTransient: true });
        }
        this.#setConnection(state === "open" ? "live" : state);
      };
      for await (const frame of open(readController.signal, { onState, stopOnAbort: false })) {
        turn ??= getView();
        if (!turn || frame.replaces) break;
        turn.add(frame);
        if (frame.type === "message") this.transcript.removeSteeringMessage(frame.payload.id);
      }
      if (turn?.ended) this.#emitEvent("answered", turn.summary);
      // Only history has the decision that began a turn without a question, and only history
      // shows whether a turn without output was stopped before it started.
      if (!turn?.ended || !turn.userMessage || !turn.hasOutput) this.#isStale = true;
      this.#setConnection("connected");
      this.#emitEvent("turn");
    } catch (error) {
      if (!readController.signal.aborted) throw error;
    } finally {
      disconnect();
      this.#isReading = false;
    }
    if (!turn?.ended) await sleep(POLL_INTERVAL_MS, signal);
  }

  async #handleError(error, signal) {
    const { kind, retryAfterMs } = classifyStreamError(error);
    const [message, pendingRequest] = [describeError(error), this.#pendingRequest];
    if (kind === "unknown") reportError(error);
    if (pendingRequest && retryAfterMs === null) {
      // After a 404, the next poll shows whether the session or an attachment is missing.
      this.#cancelPendingRequest();
      if (pendingRequest.showError) pendingRequest.showError(message);
      else this.showNotice(`The message was not sent. ${message}`);
      this.#emitEvent("change");
    } else if (error.status === 404) {
      this.isVisible = false;
      this.transcript.last?.end({});
      this.#emitEvent("gone");
    } else if (retryAfterMs === null) {
      this.showNotice(message, { isTransient: true });
      await sleep(10_000, signal);
    } else {
      pendingRequest?.onDelayed?.();
      const delay = Math.max(retryAfterMs, 1000);
      if (kind === "offline" || kind === "timeout") this.connection = "reconnecting";
      this.showNotice(message, { retryAt: Date.now() + delay, isTransient: true });
      await sleep(delay, signal);
    }
  }

  showNotice(message, { retryAt = null, isTransient = false } = {}) {
    this.notice = { message, retryAt, isTransient };
    this.#emitEvent("change");
  }

  #setConnection(connection) {
    // The turn counts as live between polls.
    this.connection = connection === "connected" && this.isBusy ? "live" : connection;
    if (connection !== "reconnecting" && this.notice?.isTransient) this.notice = null;
    this.#emitEvent("change");
  }

  #emitEvent(type, detail) {
    this.dispatchEvent(new CustomEvent(type, { detail }));
  }
}
