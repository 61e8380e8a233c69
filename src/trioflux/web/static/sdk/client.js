// The trioflux client for browsers and Node 20. client.d.ts documents every export.

const TERMINAL_TYPES = new Set(["done", "error", "interrupt"]);
const MAX_RETRIES = 7;
// A turn that has begun may survive a restart, so its reader retries for five more minutes.
const MAX_RESTART_RETRIES = MAX_RETRIES + 10;
const MAX_DELAY_MS = 30_000;
const RESPONSE_TIMEOUT_MS = 30_000;
const MAX_EVENT_LENGTH = 128 * 1024 * 1024;

// ---- Errors

export class RequestError extends Error {
  name = "RequestError";

  constructor(message, { cause, ...details }) {
    super(message, { cause });
    Object.assign(this, details);
  }
}

const createConnectionError = (cause) =>
  new RequestError(`connection lost: ${cause.message}`, { status: 0, cause });
const isOffline = () => globalThis.navigator?.onLine === false;
const isRetryable = (error) =>
  error instanceof RequestError && ([0, 408, 429].includes(error.status) || error.status >= 500);

/** A draining or full node returns 503 with `Retry-After`; another node may accept a retry. */
const isResendRequested = (error) => error.status === 503 && error.retryAfterMs <= MAX_DELAY_MS;

async function createHttpError(response, operation) {
  const error = (await response.json().catch(() => null))?.error;
  const retryAfter = response.headers.get("Retry-After") ?? "";
  const ms = /^[\d.]+$/.test(retryAfter) ? retryAfter * 1000 : Date.parse(retryAfter) - Date.now();
  return new RequestError(`${operation} failed: ${response.status}`, {
    status: response.status,
    error,
    code: error?.code,
    retryAfterMs: Number.isNaN(ms) ? undefined : Math.max(ms, 0),
  });
}

export function classifyStreamError(error) {
  // An error that was posted between windows or workers keeps only its message.
  const status = error?.status ?? Number(/ failed: (\d{3})$/.exec(error?.message)?.[1]);
  const classify = (kind, message, ms = null) => ({
    kind,
    message: error?.error?.message ?? message,
    retryAfterMs: ms && (error?.retryAfterMs ?? ms),
  });
  if (error?.name === "AbortError") return classify("abort", null);
  if (status === 429) return classify("rate_limited", "Too many requests.", 15_000);
  if (status === 503) return classify("unavailable", "The server is unavailable.", 60_000);
  if (status >= 500) return classify("server", `The server failed (${status}).`, 10_000);
  if (status === 401) return classify("unauthorized", "A valid token is needed.");
  if (status) return classify("refused", `The server refused the request (${status}).`);
  if (error?.name === "TimeoutError") return classify("timeout", "The request timed out.", 3000);
  if (status === 0 || error?.name === "TypeError" || isOffline()) {
    return classify("offline", "Cannot reach the server.", 3000);
  }
  return classify("unknown", error?.message ?? String(error));
}

// ---- Waiting

/** Returns an AbortError for an aborted signal, whatever its `reason` is. */
function createAbortError({ reason }) {
  if (reason?.name === "AbortError") return reason;
  return Object.assign(new DOMException("The wait was aborted.", "AbortError"), { cause: reason });
}

function throwIfAborted(signal) {
  if (signal?.aborted) throw createAbortError(signal);
}

/** Adds `listener` for `event`, and returns a function that removes it. */
function addListener(target, event, listener) {
  target?.addEventListener?.(event, listener);
  return () => target?.removeEventListener?.(event, listener);
}

/** Settles like `promise`, unless `signal` aborts or `onTimeout` throws after `ms`. */
function raceWithTimeout(promise, signal, ms, onTimeout) {
  let timer, removeListener;
  return new Promise((resolve, reject) => {
    const abort = () => reject(signal.reason);
    Promise.resolve(promise).then(resolve, reject);
    if (signal?.aborted) abort();
    removeListener = addListener(signal, "abort", abort);
    timer = setTimeout(() => Promise.resolve().then(onTimeout).catch(reject), ms);
  }).finally(() => {
    clearTimeout(timer);
    removeListener();
  });
}

/** Waits for the exponential back-off delay, or until the browser is online again. */
async function waitBeforeRetry(retryCount, error, signal) {
  const delayMs = retryCount && 250 * 2 ** retryCount;
  const ms = Math.min(Math.max(delayMs, error.retryAfterMs ?? 0), MAX_DELAY_MS);
  if (!ms) return;
  let wake;
  const wakeup = new Promise((resolve) => (wake = resolve));
  await raceWithTimeout(wakeup, signal, ms, wake).finally(addListener(globalThis, "online", wake));
}

/** Creates one request attempt. It is aborted by `signal`, a timeout or a network change. */
function createAttempt(signal) {
  const controller = new AbortController();
  const abortWithError = (reason) => controller.abort(createConnectionError(new Error(reason)));
  const listenerRemovers = [
    addListener(signal, "abort", () => controller.abort(signal.reason)),
    addListener(globalThis, "online", () => abortWithError("the network changed")),
  ];
  return {
    signal: controller.signal,
    wait: (promise, ms) =>
      raceWithTimeout(promise, controller.signal, ms, () =>
        abortWithError("the server did not respond in time"),
      ),
    close() {
      for (const removeListener of listenerRemovers) removeListener();
      controller.abort();
    },
  };
}

// The number of open streams per signal or stream. An open stream has its own idle timeout.
const openStreamCounts = new WeakMap();

export function withAbortTimeout(work, signal, ms = 30_000) {
  const controller = new AbortController();
  const applyTimeout = (promise) =>
    raceWithTimeout(promise, signal, ms, () => {
      if ([work, signal, controller.signal].some((key) => openStreamCounts.get(key))) return;
      throw new DOMException(`No response within ${ms} ms.`, "TimeoutError");
    }).catch((error) => {
      controller.abort(error);
      throw signal?.aborted ? createAbortError(signal) : error;
    });
  if (!work?.[Symbol.asyncIterator]) {
    return applyTimeout(typeof work === "function" ? work(controller.signal) : work);
  }
  return (async function* () {
    const frames = work[Symbol.asyncIterator]();
    try {
      for (let next = await applyTimeout(frames.next()); !next.done; next = await frames.next()) {
        yield next.value;
      }
    } finally {
      frames.return?.(); // not awaited, because the iterator may be blocked
    }
  })();
}

// ---- JSON with exact integers. Node 20 has neither `JSON.rawJSON` nor a reviver's source text.

export function parseJson(text) {
  const value = JSON.parse(text);
  if (!/\d{16}/.test(text)) return value;
  const prefix = newTurnId();
  let isInString = false;
  const quotedText = text.replace(/\\.|"|-?\d[\d.eE+-]*/g, (token) => {
    if (token === '"') isInString = !isInString;
    const isUnsafe = !isInString && /^-?\d+$/.test(token) && !Number.isSafeInteger(Number(token));
    return isUnsafe ? `"${prefix}${token}"` : token;
  });
  if (quotedText.length === text.length) return value;
  return JSON.parse(quotedText, (_, item) =>
    typeof item === "string" && item.startsWith(prefix) ? BigInt(item.slice(prefix.length)) : item,
  );
}

export function stringifyJson(value, indent) {
  let prefix;
  const replacer = (_, item) =>
    typeof item === "bigint" ? `${(prefix ??= newTurnId())}${item}` : item;
  const text = JSON.stringify(value, replacer, indent);
  return prefix ? text.replace(new RegExp(`"${prefix}(-?\\d+)"`, "g"), "$1") : text;
}

// ---- Parsing

export function createParser(maxLength = MAX_EVENT_LENGTH) {
  const decoder = new TextDecoder();
  let [partialLine, afterCR, data, event, id] = ["", false, null, "", ""];
  return (bytes) => {
    const text = decoder.decode(bytes, { stream: true });
    if (!text) return [];
    const lines = text.slice(afterCR && text[0] === "\n" ? 1 : 0).split(/\r\n?|\n/);
    afterCR = text.endsWith("\r");
    lines[0] = partialLine + lines[0];
    partialLine = lines.pop();
    const events = [];
    for (const line of lines) {
      if (!line) {
        if (data !== null) events.push({ event: event || "message", data, id });
        [data, event] = [null, ""];
        continue;
      }
      const colon = line.indexOf(":");
      const name = colon < 0 ? line : line.slice(0, colon);
      const value = line.slice(name.length + (line[name.length + 1] === " " ? 2 : 1));
      if (name === "data") data = data === null ? value : `${data}\n${value}`;
      else if (name === "event") event = value;
      else if (name === "id" && !value.includes("\0")) id = value;
    }
    if (partialLine.length + (data?.length ?? 0) > maxLength) {
      throw new RangeError(`an event is longer than the limit of ${maxLength} characters`);
    }
    return events;
  };
}

function parseFrame({ data, id }) {
  try {
    const frame = parseJson(data);
    if (typeof frame.type === "string") {
      if (frame.event_id === undefined) frame.event_id = id || null;
      return frame;
    }
  } catch {
    // Reported below as malformed, like valid JSON that is not a frame.
  }
  return { type: "malformed", event_id: id || null, payload: data, parseError: true };
}

// ---- Completing a turn from history

export function messageFrames(message) {
  const { role, event_id: lastId = null, tool_calls: calls = [] } = message;
  const buildFrame = (type, event_id, payload) => ({ type, event_id, payload, fromHistory: true });
  if (role === "tool") {
    const { tool_call_id: id, name = null, content, is_error = false, status = null } = message;
    const result = message.is_json ? parseJson(content) : content;
    return [buildFrame("turn.tool_result", lastId, { id, name, result, is_error, status })];
  }
  // Of the user messages, only one that steered a turn has an event id.
  if (role === "user" && lastId) {
    const { id, content, attachment_ids } = message;
    const attachments = attachment_ids && { attachment_ids };
    return [buildFrame("message", lastId, { id, role, content, ...attachments })];
  }
  if (role !== "assistant") return [];
  const textTypes = ["reasoning", "content"].filter((type) => message[type]);
  return [
    ...textTypes.map((type) => buildFrame(type, null, message[type])),
    ...(message.data ?? []).map((part) => buildFrame("data", null, part)),
    ...(message.sources ?? []).map((source) => buildFrame("source", null, source)),
    // A message's tool calls are its last frames.
    ...calls.map(({ id, name, arguments: args = {} }, index) => {
      const eventId = lastId && String(lastId - (calls.length - 1 - index));
      return buildFrame("turn.tool_call", eventId, { id, name, arguments: args });
    }),
  ];
}

/** Returns the non-terminal frames after `cursor` for a turn without stored text offsets. */
function buildReplacementFrames(messages, cursor) {
  const lastIds = messages.map((message) => Number(message.event_id ?? 0));
  const nextId = Math.min(...lastIds.filter((lastId) => lastId >= cursor));
  return messages.flatMap((message, index) =>
    messageFrames(message)
      .filter((frame) => Number(frame.event_id ?? lastIds[index]) > cursor)
      .map((frame) =>
        frame.event_id === null && lastIds[index] === nextId ? { ...frame, replaces: true } : frame,
      ),
  );
}

/**
 * Returns a turn's frames after `cursor`, "running" if the turn may still end, or "missing" if it
 * does not exist. Without `turnId`, the turn is the one that follows `cursor`, or else the latest.
 */
async function fetchRemainingFrames({ client, sessionId, turnId, cursor }, signal) {
  const session = await client.sessions.get(sessionId, signal);
  const isRunning = session.status === "running";
  if (cursor === null) turnId ??= session.turn_id;
  if (session.status === "idle") return "missing";
  if (isRunning && session.turn_id === turnId) return "running";
  let turn;
  try {
    turn = await client.sessions.turn(sessionId, { turnId, after: cursor ?? 0, signal });
  } catch (error) {
    if (error.status !== 404) throw error;
    return isRunning ? "running" : "missing"; // it may be queued behind the running turn
  }
  if (!turn.ending) return "running";
  // `turn.frames` omits the terminal frame if the cursor is its id, as after a malformed one.
  const frames = turn.frames?.slice(0, -1) ?? buildReplacementFrames(turn.messages, Number(cursor));
  return [...frames, turn.ending].map((frame) => ({ ...frame, fromHistory: true }));
}

// ---- Reading a stream

/** Returns two heartbeat intervals plus one second, capped at the maximum timer delay. */
const getIdleTimeoutMs = (heartbeatSeconds) =>
  Math.min(heartbeatSeconds * 2000 + 1000, 2 ** 31 - 1);

export function recoverStream(client, sessionId, options = {}) {
  const reader = new TurnReader(client, sessionId, options);
  return (reader.stream = reader.readFrames());
}

/** Reads one turn's frames exactly once, across reconnections. */
class TurnReader {
  hasConnected = false;
  hasReceivedFrame = false;
  isStopRequested = false;
  ended = false;
  /** Retries since the last new frame or heartbeat. */
  retryCount = 0;
  idleTimeoutMs = getIdleTimeoutMs(15);
  turnHeader = null;

  constructor(client, sessionId, { lastEventId, turnId, ...options }) {
    Object.assign(this, { client, sessionId, turnId, options });
    this.cursor = String(lastEventId ?? "") || null;
    const basePath = sessionId === null ? "/sessions" : getSessionPath(sessionId);
    this.sendPath = options.send && basePath + options.send.path;
  }

  async *readFrames() {
    const { signal, send, stopOnAbort = Boolean(send) } = this.options;
    throwIfAborted(signal);
    const removeAbortListener = addListener(signal, "abort", () => {
      if (!stopOnAbort || this.ended) return;
      this.isStopRequested = true;
      send?.onStop?.();
      if (this.sessionId !== null) this.#stopTurn(this.sessionId);
    });
    const removeOnlineListener = addListener(globalThis, "online", () => (this.retryCount = 0));
    try {
      for await (const batch of this.#readBatches()) {
        for (const frame of batch) {
          this.ended = TERMINAL_TYPES.has(frame.type);
          yield frame;
          if (this.ended) return;
          throwIfAborted(signal);
        }
      }
    } catch (error) {
      throwIfAborted(signal);
      if (error instanceof RequestError) error.turnId = this.turnId;
      throw error;
    } finally {
      removeAbortListener();
      removeOnlineListener();
      if (this.hasConnected) this.#updateOpenStreamCount(-1);
    }
  }

  #stopTurn(sessionId) {
    // A failed stop has no caller to report to. The turn then ends as abandoned.
    this.client.sessions.stop(sessionId, this.turnId).catch(() => {});
  }

  /** Yields the frames of each network read, and finally any frames from history. */
  async *#readBatches() {
    const { signal, onState } = this.options;
    let onlyResendRequests = true;
    for (let isFirst = true; ; isFirst = false) {
      throwIfAborted(signal);
      const attempt = createAttempt(signal);
      let error;
      try {
        const body = await this.#connect(attempt);
        if (body) yield* this.#readBody(body, attempt);
        return;
      } catch (failure) {
        error = failure;
      } finally {
        attempt.close();
      }
      throwIfAborted(signal);
      // An HTTP error on the first attempt is thrown, except for a 410 or a retryable 503.
      const isGone = error.status === 410;
      onlyResendRequests &&= isResendRequested(error);
      if (onlyResendRequests) {
        if (this.retryCount >= MAX_RETRIES) throw error;
      } else if (!isGone && (!isRetryable(error) || (isFirst && error.status))) throw error;
      if (isGone || this.retryCount >= MAX_RETRIES) {
        const remaining = await this.#completeFromHistory();
        if (remaining === "missing") throw error;
        if (remaining !== "running") return yield remaining;
      }
      onState?.({ state: "reconnecting", turnId: this.turnId, error });
      await waitBeforeRetry(this.retryCount++, error, signal);
    }
  }

  /** Returns the response body, or null if a reconnect has no frames to read. */
  async #connect(attempt) {
    const { send, onState } = this.options;
    if (send?.waitForStop) await attempt.wait(send.waitForStop(), 2 * RESPONSE_TIMEOUT_MS);
    const responsePromise = this.#requestStream(attempt.signal);
    const { status, headers, body } = await attempt.wait(responsePromise, this.idleTimeoutMs);
    if (this.sessionId === null) {
      this.sessionId = readSessionId(headers);
      this.options.onSession?.(this.sessionId);
    }
    if (status === 204 && !this.hasConnected && !send) return null;

    const turnHeader = headers.get("Trioflux-Turn-Id");
    this.turnHeader ??= turnHeader;
    // A 204 or another turn's stream means that this turn's terminal frame was malformed.
    if (status === 204 || (turnHeader && turnHeader !== this.turnHeader)) {
      throw new RequestError("the turn's terminal frame is missing", { status: 410 });
    }
    if (!this.hasConnected) this.#updateOpenStreamCount(1);
    this.hasConnected = true;
    // A steering message is answered by the running turn, which has another id.
    if (turnHeader && (!this.turnId || send?.body.if_busy === "steer"))
      this.turnId = decodeURIComponent(turnHeader);
    const heartbeat = Number(headers.get("Trioflux-Heartbeat-Seconds"));
    if (heartbeat > 0) this.idleTimeoutMs = getIdleTimeoutMs(heartbeat);
    onState?.({ state: "open", turnId: this.turnId });
    return body;
  }

  #requestStream(signal) {
    const { send } = this.options;
    const details = { operation: "stream", lastEventId: this.cursor, signal };
    // Until a frame has arrived, the start request is repeated.
    if (!send || this.hasReceivedFrame)
      return this.client.request({ ...details, path: `${getSessionPath(this.sessionId)}/stream` });
    Object.assign(details, { method: "POST", path: this.sendPath, body: send.body });
    if (this.sessionId !== null) return this.client.request(details);

    // Only the response names a new session, so a stop has to wait for its headers.
    const controller = new AbortController();
    const responsePromise = this.client.request({ ...details, signal: controller.signal });
    signal.addEventListener("abort", async () => {
      if (this.isStopRequested && this.sessionId === null) {
        await withAbortTimeout(responsePromise).then(
          ({ headers }) => this.#stopTurn(readSessionId(headers)),
          () => {},
        );
      }
      controller.abort();
    });
    return responsePromise;
  }

  async *#readBody(body, attempt) {
    const [reader, parse, openedAt] = [body.getReader(), createParser(), Date.now()];
    for (;;) {
      const read = reader.read().catch((cause) => Promise.reject(createConnectionError(cause)));
      const { done, value } = await attempt.wait(read, this.idleTimeoutMs);
      if (done) throw createConnectionError(new Error("the stream ended without a terminal frame"));
      // Heartbeats reset the retry count, but the preamble of a short-lived connection does not.
      if (Date.now() - openedAt >= 1000) this.retryCount = 0;
      yield this.#parseNewFrames(parse(value));
    }
  }

  /** A generator, so that the cursor advances only past frames that the caller has consumed. */
  *#parseNewFrames(events) {
    for (const event of events) {
      const frame = parseFrame(event);
      // A malformed frame without an id inherits the previous one, so is no duplicate.
      if (!this.#advanceCursor(frame.event_id) && !frame.parseError) continue;
      if (frame.parseError) this.options.onParseError?.(event.data);
      yield frame;
    }
  }

  /** Moves the cursor to `eventId`. Returns false if that id was already received. */
  #advanceCursor(eventId) {
    if (eventId === null) return true;
    if (this.cursor !== null && Number(eventId) <= Number(this.cursor)) return false;
    [this.cursor, this.retryCount, this.hasReceivedFrame] = [String(eventId), 0, true];
    return true;
  }

  async #completeFromHistory() {
    if (this.sessionId === null) return isOffline() ? "running" : "missing";
    const attempt = createAttempt(this.options.signal);
    try {
      return await attempt.wait(
        fetchRemainingFrames(this, attempt.signal),
        2 * RESPONSE_TIMEOUT_MS,
      );
    } catch (error) {
      if (!isRetryable(error)) throw error;
      const maxRetries = this.hasConnected ? MAX_RESTART_RETRIES : MAX_RETRIES;
      return this.retryCount < maxRetries || isOffline() ? "running" : "missing";
    } finally {
      attempt.close();
    }
  }

  #updateOpenStreamCount(delta) {
    for (const key of [this.stream, this.options.signal]) {
      if (key) openStreamCounts.set(key, (openStreamCounts.get(key) ?? 0) + delta);
    }
  }
}

// ---- The client

const getSessionPath = (id) => `/sessions/${encodeURIComponent(id)}`;
const getFilePath = (id) => `/files/${encodeURIComponent(id)}`;
const readSessionId = (headers) => decodeURIComponent(headers.get("Trioflux-Session-Id"));

function buildQuery(values) {
  const entries = Object.entries(values).filter(([, value]) => value != null);
  return entries.length ? `?${new URLSearchParams(entries)}` : "";
}

/** Encodes `body` as JSON, with U+FFFD for each lone surrogate, which `stringify` escapes. */
const encodeBody = (body) =>
  stringifyJson(body)?.replace(/\\\\|\\ud[89a-f]../g, (escape) =>
    escape === "\\\\" ? escape : "\ufffd",
  );

/** Returns the body fields that a message, a decision and a client tool's result share. */
const buildTurnFields = ({ detachSeconds, context, clientTools }) => ({
  detach_seconds: detachSeconds,
  context,
  client_tools: clientTools,
});

async function readJson(client, details) {
  const response = await client.request(details);
  const text = await response.text().catch((cause) => {
    throw details.signal?.aborted ? cause : createConnectionError(cause);
  });
  return text ? parseJson(text) : undefined;
}

/** Like `fetch`, which cannot report the progress of an upload. */
function fetchWithProgress(url, { method, headers, body, signal }, onProgress) {
  return new Promise((resolve, reject) => {
    signal?.throwIfAborted();
    const xhr = new XMLHttpRequest();
    xhr.open(method, url);
    for (const [name, value] of Object.entries(headers)) xhr.setRequestHeader(name, value);
    xhr.upload.onprogress = ({ loaded, total }) => onProgress({ loaded, total });
    const removeAbortListener = addListener(signal, "abort", () => xhr.abort());
    xhr.onloadend = () => {
      removeAbortListener();
      if (!xhr.status) return reject(signal?.reason ?? new TypeError("the upload failed"));
      const responseHeaders = { "Retry-After": xhr.getResponseHeader("Retry-After") ?? "" };
      resolve(new Response(xhr.response || null, { status: xhr.status, headers: responseHeaders }));
    };
    xhr.send(body);
  });
}

export function newTurnId() {
  // Not randomUUID, which pages served over plain HTTP do not have.
  const bytes = crypto.getRandomValues(new Uint8Array(12));
  return Array.from(bytes, (byte) => byte.toString(16).padStart(2, "0")).join("");
}

export function createClient({ baseUrl = "", getToken, refreshToken, fetch: customFetch } = {}) {
  const base = String(baseUrl).replace(/\/+$/, "");
  // Throws now if `baseUrl` is invalid, because a failed `fetch` would be retried.
  if (!customFetch) new URL(`${base}/`, globalThis.location?.href);
  let pendingRefresh = null;
  let refreshCount = 0;
  let renewal = null;

  function refreshOnce(staleToken) {
    pendingRefresh ??= (async () => {
      const newToken = await refreshToken();
      renewal = typeof newToken === "string" ? { staleToken, newToken } : null;
      refreshCount += 1;
    })().finally(() => (pendingRefresh = null));
    return pendingRefresh;
  }

  async function request(details, isRetry = false) {
    const {
      method = "GET",
      path,
      body,
      blob,
      onProgress,
      lastEventId,
      operation = "request",
      signal,
      keepalive,
    } = details;
    const previousRefreshCount = refreshCount;
    const currentToken = await getToken?.();
    const token = renewal && renewal.staleToken === currentToken ? renewal.newToken : currentToken;
    const headers = { Accept: operation === "stream" ? "text/event-stream" : "application/json" };
    if (token) headers.Authorization = `Bearer ${token}`;
    if (lastEventId) headers["Last-Event-ID"] = lastEventId;
    if (body) headers["Content-Type"] = "application/json";
    if (blob) headers["Content-Type"] = blob.type || "application/octet-stream";
    new Headers(headers); // throws for an invalid token, which must not be retried
    // Without no-store, Chromium makes a GET wait for another tab's GET of the same URL.
    const init = {
      method,
      headers,
      body: blob ?? encodeBody(body),
      signal,
      keepalive,
      cache: "no-store",
    };
    let response;
    try {
      response = await (onProgress && !customFetch && globalThis.XMLHttpRequest
        ? fetchWithProgress(base + path, init, onProgress)
        : (customFetch ?? fetch)(base + path, init));
    } catch (cause) {
      throw signal?.aborted ? cause : createConnectionError(cause);
    }
    if (response.ok) return response;
    const error = await createHttpError(response, operation);
    if (error.status !== 401 || !refreshToken || isRetry) throw error;
    try {
      if (refreshCount === previousRefreshCount) await refreshOnce(currentToken);
    } catch (cause) {
      throw Object.assign(error, { cause });
    }
    return request(details, true);
  }

  const requestJson = (details) => readJson(client, details);

  // The unconfirmed stop request per session id.
  const pendingStops = new Map();
  // A stop also ends a turn that starts later under its id, so these ids cannot name a turn again.
  const abortedInterruptIds = new Set();

  async function stop(id, turnId) {
    const path = `${getSessionPath(id)}/stop`;
    const body = turnId ? { turn_id: turnId } : undefined;
    let [pendingRequest, confirmed] = [null, null];
    const sendStop = () => {
      if (confirmed) return confirmed;
      if (pendingRequest) return pendingRequest;
      const attempt = createAttempt();
      const responsePromise = requestJson({
        method: "POST",
        path,
        body,
        keepalive: true,
        signal: attempt.signal,
      });
      pendingRequest = attempt
        .wait(responsePromise, RESPONSE_TIMEOUT_MS)
        .then((result) => (confirmed = Promise.resolve(result)));
      return (pendingRequest = pendingRequest.finally(() => {
        pendingRequest = null;
        attempt.close();
      }));
    };
    pendingStops.set(id, sendStop);
    try {
      for (let retryCount = 0; ; retryCount += 1) {
        try {
          return await sendStop();
        } catch (error) {
          // Without `turnId`, a retry could stop a later turn.
          if (!turnId || !isRetryable(error) || (retryCount >= MAX_RETRIES && !isOffline()))
            throw error;
          await waitBeforeRetry(retryCount, error);
        }
      }
    } finally {
      if (pendingStops.get(id) === sendStop) pendingStops.delete(id);
    }
  }

  function startTurn(id, send, options) {
    // A pending stop must complete first, or the server would reject the send as busy.
    const waitForStop = () =>
      pendingStops
        .get(id)?.()
        .catch(() => {});
    return recoverStream(client, id, { ...options, send: { ...send, waitForStop } });
  }

  function resumeTurn(id, interruptId, answer, signal, options) {
    const turnId = options.turnId ?? (abortedInterruptIds.has(interruptId) ? newTurnId() : null);
    const body = {
      interrupt_id: interruptId,
      ...answer,
      turn_id: turnId ?? undefined,
      ...buildTurnFields(options),
    };
    const onStop = () => abortedInterruptIds.add(interruptId);
    const readOptions = { ...options, turnId: turnId ?? interruptId, signal };
    return startTurn(id, { path: "/resume", body, onStop }, readOptions);
  }

  async function createSession(signal) {
    for (let retryCount = 0; ; retryCount += 1) {
      try {
        return await requestJson({ method: "POST", path: "/sessions", body: {}, signal });
      } catch (error) {
        if (!isResendRequested(error) || retryCount >= MAX_RETRIES) throw error;
        await waitBeforeRetry(retryCount, error, signal);
      }
    }
  }

  const sessions = {
    create: createSession,
    get: (id, signal) => requestJson({ path: getSessionPath(id), signal }),
    list: ({ limit, cursor, order, signal } = {}) =>
      requestJson({ path: `/sessions${buildQuery({ limit, cursor, order })}`, signal }),
    update: (id, { title, metadata }, signal) =>
      requestJson({ method: "PATCH", path: getSessionPath(id), body: { title, metadata }, signal }),
    state: (id, signal) => requestJson({ path: `${getSessionPath(id)}/state`, signal }),
    turn(id, { turnId, after, signal } = {}) {
      const query = buildQuery({ turn_id: turnId, after });
      return requestJson({ path: `${getSessionPath(id)}/turn${query}`, signal });
    },
    delete: (id, signal) => requestJson({ method: "DELETE", path: getSessionPath(id), signal }),
    messages(id, { last, superseded, signal } = {}) {
      const query = buildQuery({ last, superseded });
      return requestJson({ path: `${getSessionPath(id)}/messages${query}`, signal });
    },
    stop,
    stream(id, content, attachmentIds, onParseError, signal, options = {}) {
      const turnId = options.turnId ?? newTurnId();
      const body = {
        content,
        attachment_ids: attachmentIds ?? undefined,
        turn_id: turnId,
        if_busy: options.ifBusy,
        rewind_to: options.rewindTo,
        message_id: options.messageId,
        ...buildTurnFields(options),
      };
      const send = { path: "/stream", body };
      return startTurn(id, send, { ...options, turnId, onParseError, signal });
    },
    resumeStream(id, interruptId, decision, modifiedArgs, signal, options = {}) {
      const answer = { decision, modified_args: modifiedArgs ?? undefined, reason: options.reason };
      return resumeTurn(id, interruptId, answer, signal, options);
    },
    submitResult(id, interruptId, { result = null, error }, signal, options = {}) {
      const answer = error === undefined ? { result } : { error };
      return resumeTurn(id, interruptId, answer, signal, options);
    },
    reconnect: (id, lastEventId, signal, options = {}) =>
      recoverStream(client, id, { ...options, lastEventId, signal }),
  };
  const files = {
    async upload(blob, { name = blob.name, onProgress, signal } = {}) {
      const path = `/files${buildQuery({ name })}`;
      const file = await requestJson({ method: "POST", path, blob, onProgress, signal });
      onProgress?.({ loaded: blob.size, total: blob.size });
      return file;
    },
    get: (id, signal) => request({ path: getFilePath(id), signal }),
    delete: (id, signal) => requestJson({ method: "DELETE", path: getFilePath(id), signal }),
  };
  const getUser = (signal) => requestJson({ path: "/me", signal });
  const client = { sessions, files, getUser, request };
  return client;
}
