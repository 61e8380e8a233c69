// In every JSON value, an integer beyond `Number.MAX_SAFE_INTEGER` is a `bigint`.

export interface ToolCall {
  id: string;
  name: string;
  arguments: Record<string, unknown>;
}

/** `unknown` means that the turn ended while the call was running. */
export type ResultStatus = "ok" | "error" | "rejected" | "not_run" | "unknown";

export interface ToolResult {
  id: string;
  name: string;
  /** Any JSON value. */
  result: unknown;
  is_error: boolean;
  status: ResultStatus;
}

export interface Interrupt {
  interrupt_id: string;
  /** Answer an `approval` with `resumeStream`, and a `client_tool` with `submitResult`. */
  kind: "approval" | "client_tool";
  tool_call: ToolCall;
  /** If a sub-agent made `tool_call`, the calls that lead to it, outermost first. */
  subagent_call_ids?: string[];
}

/** A tool that this client runs. `parameters` is a JSON Schema. */
export interface ClientTool {
  name: string;
  description?: string;
  parameters?: Record<string, unknown>;
}

/** A later part with the same `name` and a non-null `id` replaces this one. */
export interface DataPart {
  name: string;
  id: string | null;
  value: unknown;
}

export interface Source {
  url: string;
  title: string | null;
}

export interface SteeringMessage {
  id: string;
  role: "user";
  content: string;
  attachment_ids?: string[];
}

/** A frame of the sub-agent that runs the call `call_id`. */
export type SubagentFrame = { call_id: string } & (
  | { type: "content" | "reasoning"; payload: string }
  | { type: "turn.tool_call"; payload: ToolCall }
  | { type: "turn.tool_result"; payload: ToolResult }
  | { type: "data"; payload: DataPart }
  | { type: "source"; payload: Source }
  | { type: "subagent"; payload: SubagentFrame }
  | { type: "custom" | "state" | "done" | "error" | "interrupt"; payload: unknown }
);

export interface FileInfo {
  /** The value for `attachmentIds`. */
  id: string;
  name: string;
  media_type: string;
  size: number;
}

/** Null means that the model did not report it. */
export interface Usage {
  input_tokens: number | null;
  output_tokens: number | null;
  complete: boolean;
  cached_input_tokens?: number;
  reasoning_tokens?: number;
}

interface FrameOf<Type extends string, Payload> {
  type: Type;
  /** The cursor to reconnect from. Null on a `store_error`, and on text from history. */
  event_id: string | null;
  payload: Payload;
  /** The frame was rebuilt from the session's history. */
  fromHistory?: true;
  /**
   * The payload is a message's whole text, and replaces the part already received. Set only for a
   * cursor inside a turn that release 0.1.0 stored.
   */
  replaces?: true;
  /** Only on a `malformed` frame, whose payload is its raw text. */
  parseError?: true;
}

type TerminalFrameOf<Type extends string, Payload> = FrameOf<
  Type,
  Payload & {
    usage: Usage | null;
    /** The ids of messages that were omitted from the model's prompt. */
    omitted_message_ids?: string[];
  }
>;

export type TerminalFrame =
  | TerminalFrameOf<
      "done",
      { reason: "complete" | "length" | "stopped" | "abandoned"; attempts?: number }
    >
  | TerminalFrameOf<"error", { code: string; message: string; [detail: string]: unknown }>
  | TerminalFrameOf<"interrupt", Interrupt>;

export type Frame =
  | FrameOf<"content" | "reasoning" | "malformed", string>
  | FrameOf<"turn.tool_call", ToolCall>
  | FrameOf<"turn.tool_result", ToolResult>
  | FrameOf<"custom", unknown>
  | FrameOf<"data", DataPart>
  | FrameOf<"source", Source>
  | FrameOf<"state", Record<string, unknown>>
  | FrameOf<"message", SteeringMessage>
  | FrameOf<"subagent", SubagentFrame>
  | TerminalFrame;

/** The request is sent on the first iteration. Leaving the loop early only detaches. */
export type FrameStream = AsyncGenerator<Frame, void, undefined>;

export interface Session {
  id: string;
  status: "idle" | "running" | "interrupted" | "done" | "error";
  turn_id: string | null;
  last_event_id: string | null;
  /** The pending interrupt. A later turn that was stopped before it started does not clear it. */
  interrupt: Interrupt | null;
  title: string | null;
  metadata: Record<string, unknown>;
  ending: TerminalFrame | null;
  created_at: number;
  updated_at: number;
}

export interface Message {
  role: "user" | "assistant" | "tool";
  content: string;
  id?: string;
  turn_id?: string;
  event_id?: string;
  attachment_ids?: string[];
  reasoning?: string;
  tool_calls?: ToolCall[];
  reason?: string;
  usage?: Usage;
  tool_call_id?: string;
  name?: string;
  is_error?: boolean;
  /** Present on every tool message. */
  status?: ResultStatus;
  /** Whether `content` is the JSON encoding of a tool result that was not a string. */
  is_json?: boolean;
  decision?: "approve" | "reject";
  modified_args?: Record<string, unknown>;
  data?: DataPart[];
  sources?: Source[];
  /** A rewind replaced this message. Only with the option `superseded`. */
  superseded?: true;
}

export interface Turn {
  id: string;
  first_event_id: string;
  last_event_id: string | null;
  ending: TerminalFrame | null;
  messages: Message[];
  /** The frames that follow the option `after`, if the turn has ended. */
  frames: Frame[] | null;
}

export interface ReadOptions {
  /** Called each time the connection opens or is lost. */
  onState?(change: { state: "open" | "reconnecting"; turnId?: string; error?: RequestError }): void;
  /** Called with the raw text of each malformed frame. */
  onParseError?(raw: string): void;
  /** Whether an abort also stops the turn. True for a send or a decision, false for `reconnect`. */
  stopOnAbort?: boolean;
}

export interface TurnOptions extends ReadOptions {
  /** The idempotency key. Reusing one attaches to its turn. */
  turnId?: string;
  detachSeconds?: number;
  /** Any JSON value, which the agent reads as `turn.context`. */
  context?: unknown;
  clientTools?: ClientTool[];
}

export interface SendOptions extends Omit<TurnOptions, "onParseError"> {
  /** With `steer`, the message joins the running turn, and the stream is that turn's. */
  ifBusy?: "reject" | "replace" | "queue" | "steer";
  /** With `steer`, the cursor from which to read the running turn. */
  lastEventId?: string | number | null;
  /** Called with the id of the session that a send with a null `id` created. */
  onSession?(id: string): void;
  /** The id of a user message to supersede, with all later messages. */
  rewindTo?: string;
  /** The id that this message gets in the history. */
  messageId?: string;
}

export interface Sessions {
  /** Creates a session. Retries after a 503 with `Retry-After`. */
  create(signal?: AbortSignal): Promise<Session>;
  get(id: string, signal?: AbortSignal): Promise<Session>;
  /** Returns up to `limit` sessions, newest first, from a previous page's `cursor`. */
  list(options?: {
    limit?: number;
    cursor?: string | null;
    /** With `updated`, the most recently used session is first. */
    order?: "created" | "updated";
    signal?: AbortSignal;
  }): Promise<{ sessions: Session[]; next_cursor: string | null }>;
  update(
    id: string,
    fields: { title?: string; metadata?: Record<string, unknown> },
    signal?: AbortSignal,
  ): Promise<Session>;
  /** Returns the agent's `turn.state`, without the keys that begin with `_`. */
  state(id: string, signal?: AbortSignal): Promise<{ state: Record<string, unknown> }>;
  /** Returns the turn `turnId`, or the one that follows the cursor `after`, or the latest. */
  turn(
    id: string,
    options?: { turnId?: string; after?: string | number; signal?: AbortSignal },
  ): Promise<Turn>;
  delete(id: string, signal?: AbortSignal): Promise<void>;
  messages(
    id: string,
    options?: { last?: number; superseded?: boolean; signal?: AbortSignal },
  ): Promise<{ messages: Message[] }>;
  /** Resolves when the turn has ended. Transient errors are retried only with a `turnId`. */
  stop(id: string, turnId?: string): Promise<{ stopped: boolean }>;
  /**
   * Sends a message, to a new session if `id` is null. An abort stops the turn, and the loop throws
   * an AbortError.
   */
  stream(
    id: string | null,
    content: string,
    attachmentIds?: string[] | null,
    onParseError?: ((raw: string) => void) | null,
    signal?: AbortSignal | null,
    options?: SendOptions,
  ): FrameStream;
  /** Submits a decision for an interrupt, which starts the next turn. */
  resumeStream(
    id: string,
    interruptId: string,
    decision: "approve" | "reject",
    modifiedArgs?: Record<string, unknown> | null,
    signal?: AbortSignal | null,
    options?: TurnOptions & { /** Why the call is rejected. The model is told. */ reason?: string },
  ): FrameStream;
  /** Submits the outcome of a client tool, which starts the next turn. */
  submitResult(
    id: string,
    interruptId: string,
    outcome: { result: unknown } | { error: string },
    signal?: AbortSignal | null,
    options?: TurnOptions,
  ): FrameStream;
  /** Reads after `lastEventId`, or the latest turn from its start. An abort only detaches. */
  reconnect(
    id: string,
    lastEventId?: string | number | null,
    signal?: AbortSignal | null,
    options?: ReadOptions,
  ): FrameStream;
}

export interface Files {
  /** Uploads `blob`. In Node, or with a custom `fetch`, `onProgress` is called only at the end. */
  upload(
    blob: Blob,
    options?: {
      /** Defaults to the name of a `File`. */
      name?: string;
      onProgress?(progress: { loaded: number; total: number }): void;
      signal?: AbortSignal;
    },
  ): Promise<FileInfo>;
  /** Returns the response whose body is the file. */
  get(id: string, signal?: AbortSignal): Promise<Response>;
  delete(id: string, signal?: AbortSignal): Promise<void>;
}

export interface Client {
  sessions: Sessions;
  files: Files;
  /** Returns the authenticated user's name, which is null without authentication. */
  getUser(signal?: AbortSignal): Promise<{ user: string | null }>;
  /** Requests any route, with authorization and token refresh. Throws a RequestError unless 2xx. */
  request(details: {
    path: string;
    method?: string;
    body?: object;
    signal?: AbortSignal;
  }): Promise<Response>;
}

/** Creates a client. Throws a TypeError if `baseUrl` is invalid. */
export function createClient(options?: {
  /** Defaults to the page's origin. Required in Node. */
  baseUrl?: string | URL;
  /** Called before each request. */
  getToken?(): string | null | undefined | Promise<string | null | undefined>;
  /** Called once for any number of concurrent 401s. It returns the token, or renews `getToken`'s. */
  refreshToken?(): unknown;
  fetch?: typeof fetch;
}): Client;

/** Yields one turn's frames exactly once. Implements `stream`, `resumeStream` and `reconnect`. */
export function recoverStream(
  client: Client,
  sessionId: string | null,
  options?: ReadOptions & {
    lastEventId?: string | number | null;
    turnId?: string;
    signal?: AbortSignal | null;
    /** An idempotent POST that starts the turn. `path` is relative to the session's path. */
    send?: { path: string; body: object };
  },
): FrameStream;

/** An HTTP error, such as `stream failed: 429`, or a lost connection, whose `status` is 0. */
export class RequestError extends Error {
  private constructor();
  status: number;
  /** The error object in the response body. */
  error?: { code: string; message: string };
  code?: string;
  retryAfterMs?: number;
  /** Pass it as the `turnId` option to retry the send without starting a second turn. */
  turnId?: string;
}

export interface ErrorVerdict {
  kind:
    | "abort"
    | "offline"
    | "timeout"
    | "rate_limited"
    | "unavailable"
    | "server"
    | "unauthorized"
    | "refused"
    | "unknown";
  /** The text to display. Null for an abort. */
  message: string | null;
  /** The delay before a retry. Null if a retry would not help. */
  retryAfterMs: number | null;
}

/** Returns the kind of `error`, a message to display, and the delay before a retry. */
export function classifyStreamError(error: unknown): ErrorVerdict;

/**
 * Waits for `work`, even if it ignores its signal, but throws an AbortError as soon as `signal`
 * aborts, or a TimeoutError after `ms` (default 30 s). The timeout does not apply once `work`, or a
 * stream under the same signal, has received its response headers.
 */
export function withAbortTimeout<T>(
  work: AsyncIterable<T>,
  signal?: AbortSignal | null,
  ms?: number,
): AsyncGenerator<T, void, undefined>;
export function withAbortTimeout<T>(
  work: PromiseLike<T> | ((signal: AbortSignal) => PromiseLike<T>),
  signal?: AbortSignal | null,
  ms?: number,
): Promise<T>;

/** Converts a stored `message` to frames, so that the same code renders history and streams. */
export function messageFrames(message: Message): Frame[];

/** Like `JSON.parse`, but returns a `bigint` for an integer that a number cannot hold exactly. */
export function parseJson(text: string): unknown;

/** Like `JSON.stringify`, but writes a `bigint` as an integer. */
export function stringifyJson(value: unknown, indent?: number): string;

/** Returns a random turn id. */
export function newTurnId(): string;

/**
 * Returns an SSE parser, which takes chunks split at any byte and returns the completed events. The
 * parser throws a RangeError if an event exceeds `maxLength` characters.
 */
export function createParser(
  maxLength?: number,
): (bytes: Uint8Array) => { event: string; data: string; id: string }[];
