// Type-checked against the installed package, and never run.

import { classifyStreamError, createClient, RequestError, withAbortTimeout } from "trioflux-client";

const { sessions, files } = createClient({
  baseUrl: "/",
  getToken: () => null,
  refreshToken: async () => "t",
});
const { signal } = new AbortController();
const { id } = await withAbortTimeout((signal) => sessions.create(signal));
try {
  for await (const frame of sessions.stream(id, "hi", [], console.warn, signal, {
    ifBusy: "queue",
  })) {
    if (frame.type === "content") frame.payload satisfies string;
    if (frame.type === "turn.tool_result") frame.payload.status satisfies string;
    if (frame.type === "source") frame.payload.url satisfies string;
    if (frame.type === "subagent" && frame.payload.type === "content")
      frame.payload.payload satisfies string;
    if (frame.type === "done") frame.payload.omitted_message_ids satisfies string[] | undefined;
    if (frame.type === "interrupt") {
      frame.payload.kind satisfies "approval" | "client_tool";
      sessions.submitResult(id, frame.payload.interrupt_id, { result: 1n }, signal, { context: {} });
      const next = sessions.resumeStream(id, frame.payload.interrupt_id, "approve", {}, signal);
      for await (const { event_id } of withAbortTimeout(next, signal))
        sessions.reconnect(id, event_id);
    }
    if (frame.type === "done" || frame.type === "error" || frame.type === "interrupt")
      frame.payload.usage?.input_tokens satisfies number | null | undefined;
    // @ts-expect-error: only some payloads are text
    frame.payload satisfies string;
  }
} catch (error) {
  if (error instanceof RequestError) error.status satisfies number;
  classifyStreamError(error).retryAfterMs satisfies number | null;
}
const [message] = (await sessions.messages(id)).messages;
message.status satisfies string | undefined;
message.is_json satisfies boolean | undefined;
const file = await files.upload(new Blob(["a"]), { name: "a", onProgress: ({ loaded }) => loaded });
sessions.stream(null, "hi", [file.id], null, null, { ifBusy: "steer", onSession: (id) => id.length });
(await sessions.update(id, { title: "a" })).metadata satisfies object;
// @ts-expect-error: not a decision
sessions.resumeStream(id, "i", "maybe");
