import assert from "node:assert/strict";
import { test } from "node:test";
import {
  advanceClock, ATTACH, classifyStreamError, collectFrames, createClient, createParser,
  createScriptedClient, encodeDone, encodeText, failConnection, respondError, respondJson,
  respondNoContent, respondSse, RESUME, SEND, setOnline, STATUS, STOP,
} from "./harness.js";

test("each session method uses its route", async () => {
  const { sessions, getRequests } = createScriptedClient({
    "POST /sessions": respondJson({ id: "s" }),
    "GET /sessions": respondJson("page 1"),
    "GET /sessions?limit=2&cursor=a%26b": respondJson("page 2"),
    "GET /sessions/a%2Fb": respondJson("escaped"),
    "GET /sessions/s/messages?last=3": respondJson({ messages: [] }),
    "DELETE /sessions/s": respondNoContent,
    [STOP]: respondJson({ stopped: false }),
  });
  assert.deepEqual(await sessions.create(), { id: "s" });
  assert.equal(await sessions.list(), "page 1");
  assert.equal(await sessions.list({ limit: 2, cursor: "a&b" }), "page 2");
  assert.equal(await sessions.get("a/b"), "escaped");
  assert.deepEqual(await sessions.messages("s", { last: 3 }), { messages: [] });
  assert.equal(await sessions.delete("s"), undefined);
  assert.deepEqual(await sessions.stop("s"), { stopped: false });
  assert.equal(getRequests(STOP)[0].body, undefined);
  await assert.rejects(sessions.get("other"), { status: 404, code: "not_found" });
});

test("stream, resumeStream and reconnect send their arguments and parse frames", async () => {
  const response = respondSse(
    "retry: 500\n\n",
    encodeText(8, "第"),
    ": beat\n\n",
    encodeText(9, "三"),
    encodeDone(10),
  );
  const { sessions, requests } = createScriptedClient({
    [SEND]: response,
    [RESUME]: response,
    [ATTACH]: response,
  });
  for (const stream of [
    sessions.stream("s", "hi", ["f"], null, null, { turnId: "t", ifBusy: "queue" }),
    sessions.resumeStream("s", "i", "approve", { amount: 1 }),
    sessions.reconnect("s", 7),
  ]) {
    const result = collectFrames(stream);
    await advanceClock();
    assert.deepEqual([result.text, result.ended], ["第三", true]);
    assert.deepEqual(result.frames[0], { type: "content", event_id: "8", payload: "第" });
  }
  assert.deepEqual(
    requests.map((request) => request.body),
    [
      { content: "hi", attachment_ids: ["f"], turn_id: "t", if_busy: "queue" },
      { interrupt_id: "i", decision: "approve", modified_args: { amount: 1 } },
      undefined,
    ],
  );
  assert.equal(requests[2].headers["Last-Event-ID"], "7");
});

test("a malformed frame is reported, and later frames are intact", async () => {
  const rawTexts = [];
  const malformedEvents = ["id: 2\ndata: {oops\n\n", "data: null\n\n", "data: 5\n\n"];
  const { sessions } = createScriptedClient({
    [SEND]: respondSse(
      encodeText(1, "a") + malformedEvents.join("") + encodeText(3, "b"),
      encodeDone(4),
    ),
  });
  const result = collectFrames(sessions.stream("s", "hi", [], (raw) => rawTexts.push(raw)));
  await advanceClock();
  assert.deepEqual(rawTexts, ["{oops", "null", "5"]);
  assert.deepEqual(
    result.frames.filter((frame) => frame.parseError).map((frame) => frame.payload),
    rawTexts,
  );
  assert.deepEqual([result.text, result.ended], ["ab", true]);
});

test("the parser refuses an event past its limit, in one line or many", () => {
  for (const chunk of ["data: aaaa", "data: aaaa\n"]) {
    const parse = createParser(100);
    assert.throws(() => Array(50).fill(Buffer.from(chunk)).forEach(parse), /limit of 100/);
  }
});

const requireToken =
  (token, response, delay = 0) =>
  async (request) => {
    if (delay) await new Promise((resolve) => setTimeout(resolve, delay));
    return request.headers.Authorization === `Bearer ${token}`
      ? response()
      : respondError(401, "unauthorized")();
  };

test("concurrent 401s share one refresh, even one that arrives after it", async () => {
  let [token, refreshCount] = ["old", 0];
  const refreshToken = async () => {
    refreshCount += 1;
    await new Promise((resolve) => setTimeout(resolve, 200));
    token = "new";
  };
  const { sessions, getRequests } = createScriptedClient(
    {
      [SEND]: requireToken("new", respondSse(encodeDone(1))),
      [STATUS]: requireToken("new", respondJson("late"), 500),
    },
    { getToken: async () => token, refreshToken },
  );
  const streams = [1, 2, 3].map(() => collectFrames(sessions.stream("s", "hi")));
  const late = sessions.get("s");
  await advanceClock(1000);
  assert.deepEqual([refreshCount, await late, getRequests(SEND).length], [1, "late", 6]);
  assert.ok(streams.every((result) => result.ended));
});

test("the token that a refresh returns is used from then on", async () => {
  const options = { getToken: () => "old", refreshToken: () => "new" };
  const { sessions, requests } = createScriptedClient(
    { [STATUS]: requireToken("new", respondJson(1)) },
    options,
  );
  await sessions.get("s");
  await sessions.get("s");
  assert.equal(requests.length, 3);
});

test("a second 401, or a failed refresh, is reported and not retried", async () => {
  for (const [refreshToken, requestCount] of [
    [() => "bad", 2],
    [failConnection, 1],
    [undefined, 1],
  ]) {
    const { sessions, requests } = createScriptedClient(
      { [SEND]: respondError(401) },
      { refreshToken },
    );
    const result = collectFrames(sessions.stream("s", "hi"));
    await advanceClock(2000);
    assert.deepEqual([result.error.message, requests.length], ["stream failed: 401", requestCount]);
  }
});

test("an HTTP error has its status and the server's error object", async () => {
  for (const status of [400, 404, 409, 429, 500, 503]) {
    const { sessions, requests } = createScriptedClient({ [SEND]: respondError(status, "why") });
    const result = collectFrames(sessions.stream("s", "hi"));
    await advanceClock(1000);
    assert.equal(result.error.message, `stream failed: ${status}`);
    assert.equal(result.error.status, status);
    assert.deepEqual(result.error.error, { code: "why", message: "because of why" });
    assert.deepEqual(
      [result.error.turnId],
      requests.map((request) => request.body.turn_id),
    );
  }
});

test("an invalid baseUrl or token is thrown without retries", async () => {
  assert.throws(() => createClient({ baseUrl: "no scheme" }), TypeError);
  const { sessions, requests } = createScriptedClient({}, { getToken: () => "令牌" });
  const result = collectFrames(sessions.stream("s", "hi"));
  await advanceClock();
  assert.deepEqual([result.error.name, requests], ["TypeError", []]);
});

test("errors are classified, and Retry-After overrides the default delay", async () => {
  const classifyResponse = async (response) => {
    const error = await createScriptedClient({ [STATUS]: response })
      .sessions.get("s")
      .catch((error) => error);
    const { kind, retryAfterMs } = classifyStreamError(error);
    return [kind, retryAfterMs];
  };
  const respondWithRetryAfter = (status, value) =>
    respondError(status, "x", { "Retry-After": value });
  assert.deepEqual(await classifyResponse(failConnection), ["offline", 3000]);
  assert.deepEqual(await classifyResponse(respondError(429)), ["rate_limited", 15_000]);
  assert.deepEqual(await classifyResponse(respondError(503)), ["unavailable", 60_000]);
  assert.deepEqual(await classifyResponse(() => new Response("<html>", { status: 502 })), [
    "server",
    10_000,
  ]);
  assert.deepEqual(await classifyResponse(respondError(401)), ["unauthorized", null]);
  assert.deepEqual(await classifyResponse(respondError(409)), ["refused", null]);
  assert.deepEqual(await classifyResponse(respondWithRetryAfter(429, "2")), ["rate_limited", 2000]);
  assert.deepEqual(await classifyResponse(respondWithRetryAfter(503, "0")), ["unavailable", 0]);
  assert.deepEqual(
    await classifyResponse(respondWithRetryAfter(503, new Date(9000).toUTCString())),
    ["unavailable", 9000],
  );
  assert.deepEqual(await classifyResponse(respondWithRetryAfter(503, "soon")), [
    "unavailable",
    60_000,
  ]);
  assert.equal(classifyStreamError(new Error("stream failed: 429")).kind, "rate_limited");
  assert.equal(classifyStreamError(new TypeError("Failed to fetch")).kind, "offline");
  assert.equal(classifyStreamError(undefined).kind, "unknown");
  setOnline(false);
  assert.deepEqual(classifyStreamError(AbortSignal.abort().reason), {
    kind: "abort",
    message: null,
    retryAfterMs: null,
  });
});
