import assert from "node:assert/strict";
import { test } from "node:test";
import {
  advanceClock, ATTACH, collectFrames, createScriptedClient, encodeDone, encodeText, failConnection,
  HANG, parseJson, respondJson, respondSse, respondSseWithHeaders, RESUME, SEND, STATUS, STOP,
  stringifyJson,
} from "./harness.js";

const CREATE = "POST /sessions/stream";
const sessionHeaders = { "Trioflux-Session-Id": "s" };

test("integers survive parsing and encoding exactly", () => {
  const text = String.raw`[9007199254740991,-9007199254740993,0.1234567890123456,1e+21,"\"1234567890123456789\\",{"1234567890123456789":1234567890123456789}]`;
  const value = parseJson(text);
  assert.deepEqual(value.slice(0, 2), [9007199254740991, -9007199254740993n]);
  assert.equal(stringifyJson(value), text);
});

test("a frame's integer is exact in the decision that repeats it", async () => {
  const { sessions, getRequests } = createScriptedClient({
    [SEND]: respondSse('id: 1\ndata: {"type":"interrupt","payload":{"n":1234567890123456789}}\n\n'),
    [RESUME]: respondSse(encodeDone(2)),
  });
  const { payload } = (await sessions.stream("s", "hi").next()).value;
  await sessions.resumeStream("s", "i", "approve", payload).next();
  assert.match(getRequests(RESUME)[0].rawBody, /"n":1234567890123456789\}/);
});

test("context, client tools, results and reasons are sent", async () => {
  const done = respondSse(encodeDone(1));
  const { sessions, requests } = createScriptedClient({ [SEND]: done, [RESUME]: done });
  const options = { turnId: "t", context: { a: 1 }, clientTools: [{ name: "n" }] };
  await sessions.stream("s", "hi", null, null, null, options).next();
  await sessions.submitResult("s", "i", { result: undefined }).next();
  await sessions.submitResult("s", "i", { error: "e" }).next();
  await sessions.resumeStream("s", "i", "reject", null, null, { reason: "r", turnId: "u" }).next();
  assert.deepEqual(
    requests.map(({ body }) => body),
    [
      { content: "hi", turn_id: "t", context: { a: 1 }, client_tools: [{ name: "n" }] },
      { interrupt_id: "i", result: null },
      { interrupt_id: "i", error: "e" },
      { interrupt_id: "i", decision: "reject", reason: "r", turn_id: "u" },
    ],
  );
});

test("a decision that follows an aborted one has a new turn id", async () => {
  const { sessions, getRequests } = createScriptedClient({
    [RESUME]: respondSse(HANG),
    [STOP]: respondJson({ stopped: false }),
  });
  const controller = new AbortController();
  collectFrames(sessions.resumeStream("s", "i", "approve", null, controller.signal));
  await advanceClock();
  controller.abort();
  collectFrames(sessions.resumeStream("s", "i", "approve"));
  await advanceClock();
  assert.match(getRequests(RESUME)[1].body.turn_id, /^\w{24}$/);
});

test("a send without a session id creates one session, and reconnects to it", async () => {
  const { sessions, requests } = createScriptedClient({
    [CREATE]: [
      respondSseWithHeaders(sessionHeaders),
      respondSseWithHeaders(sessionHeaders, encodeText(1, "a")),
    ],
    [ATTACH]: respondSse(encodeDone(2)),
  });
  const ids = [];
  const options = { onSession: (id) => ids.push(id) };
  const result = collectFrames(sessions.stream(null, "hi", null, null, null, options));
  await advanceClock(1000);
  assert.deepEqual([result.ended, ids], [true, ["s"]]);
  assert.deepEqual(requests.map(({ route }) => route), [CREATE, CREATE, ATTACH]);
});

test("an abort before a new session is named stops its turn afterwards", async () => {
  const respond = respondSseWithHeaders(sessionHeaders, HANG);
  const { sessions, getRequests } = createScriptedClient({
    [CREATE]: () => new Promise((resolve) => setTimeout(() => resolve(respond()), 300)),
    [STOP]: respondJson({ stopped: true }),
  });
  const controller = new AbortController();
  collectFrames(sessions.stream(null, "hi", null, null, controller.signal, { turnId: "t" }));
  await advanceClock(100);
  controller.abort();
  await advanceClock(300);
  assert.deepEqual(getRequests(STOP)[0].body, { turn_id: "t" });
});

test("a steering message is sent with a cursor, and an abort stops the running turn", async () => {
  const { sessions, requests } = createScriptedClient({
    [SEND]: respondSseWithHeaders({ "Trioflux-Turn-Id": "running" }, HANG),
    [STOP]: respondJson({ stopped: true }),
  });
  const controller = new AbortController();
  const options = { ifBusy: "steer", lastEventId: 4 };
  collectFrames(sessions.stream("s", "hi", null, null, controller.signal, options));
  await advanceClock();
  controller.abort();
  await advanceClock();
  assert.deepEqual(
    [requests[0].headers["Last-Event-ID"], requests[1].body],
    ["4", { turn_id: "running" }],
  );
});

test("a turn is followed across a restart of two minutes", async () => {
  const { sessions } = createScriptedClient({
    [SEND]: respondSse(encodeText(1, "a")),
    [ATTACH]: [...Array(9).fill(failConnection), respondSse(encodeText(2, "b"), encodeDone(3))],
    [STATUS]: failConnection,
  });
  const result = collectFrames(sessions.stream("s", "hi"));
  await advanceClock(125_000);
  assert.deepEqual([result.text, result.ended], ["ab", true]);
});
