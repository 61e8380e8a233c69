import assert from "node:assert/strict";
import { test } from "node:test";
import {
  advanceClock, ATTACH, collectFrames, createScriptedClient, DISCONNECT, encodeDone, encodeText,
  failConnection, HANG, network, respondError, respondJson, respondNoContent, respondSse,
  respondSseWithHeaders, RESUME, SEND, setOnline, STATUS, waitForever,
} from "./harness.js";

const getIntervals = (requests) =>
  requests.slice(1).map((request, index) => request.at - requests[index].at);
const getCursors = (requests) => requests.map((request) => request.headers["Last-Event-ID"]);
const sendMessage = (sessions) =>
  collectFrames(sessions.stream("s", "hi", [], null, null, { turnId: "t" }));

test("a disconnect at any byte loses and duplicates nothing", async () => {
  const frames = [encodeText(1, "第一"), encodeText(2, "😀"), encodeDone(3)];
  const body = Buffer.from(frames.join(""));
  const respondAfterCursor = (request) =>
    respondSse(...frames.slice(Number(request.headers["Last-Event-ID"] ?? 0)))();
  for (let offset = 0; offset < body.length; offset += 1) {
    const { sessions } = createScriptedClient({
      [SEND]: [respondSse(body.subarray(0, offset), DISCONNECT), respondAfterCursor],
      [ATTACH]: respondAfterCursor,
    });
    const result = sendMessage(sessions);
    await advanceClock();
    assert.deepEqual(
      result.frames.map((frame) => frame.event_id),
      ["1", "2", "3"],
    );
    assert.equal(result.text, "第一😀");
  }
});

test("duplicate frames are dropped", async () => {
  const allFrames = respondSse(encodeText(9, "a"), encodeText(10, "b"), encodeDone(11));
  const result = sendMessage(
    createScriptedClient({ [SEND]: respondSse(encodeText(9, "a")), [ATTACH]: allFrames }).sessions,
  );
  await advanceClock();
  assert.equal(result.text, "ab");
});

test("a disconnect before the first frame repeats the same send or decision", async () => {
  const responses = [
    failConnection,
    respondSse("retry: 1\n\n", DISCONNECT),
    respondError(503),
    respondSse(encodeText(1, "a"), encodeDone(2)),
  ];
  const { sessions, getRequests } = createScriptedClient({
    [SEND]: responses,
    [RESUME]: responses,
  });
  const results = [
    collectFrames(sessions.stream("s", "hi")),
    collectFrames(sessions.resumeStream("s", "i", "reject")),
  ];
  await advanceClock(2000);
  assert.deepEqual(
    results.map((result) => result.text),
    ["a", "a"],
  );
  assert.match(getRequests(SEND)[0].body.turn_id, /^\w{24}$/);
  for (const requests of [getRequests(SEND), getRequests(RESUME)]) {
    assert.deepEqual(
      requests.map((request) => request.body),
      Array(4).fill(requests[0].body),
    );
  }
});

test("an idle session's error is thrown after seven retries with back-off", async () => {
  const { sessions, requests } = createScriptedClient({
    [SEND]: respondSse(encodeText(1, "a")),
    [ATTACH]: failConnection,
    [STATUS]: respondJson({ status: "idle" }),
  });
  const result = sendMessage(sessions);
  await advanceClock(40_000);
  assert.deepEqual(
    requests.map((request) => request.route),
    [SEND, ...Array(7).fill(ATTACH), STATUS],
  );
  assert.deepEqual(getIntervals(requests), [0, 500, 1000, 2000, 4000, 8000, 16_000, 0]);
  assert.equal(result.error.status, 0);
});

test("a running turn is retried beyond the limit, at intervals of up to 30 s", async () => {
  const { sessions, getRequests } = createScriptedClient({
    [SEND]: respondSse(encodeText(1, "a")),
    [ATTACH]: [...Array(9).fill(respondError(502)), respondSse(encodeText(2, "b"), encodeDone(3))],
    [STATUS]: respondJson({ status: "running", turn_id: "t" }),
  });
  const result = sendMessage(sessions);
  await advanceClock(125_000);
  assert.deepEqual(getIntervals(getRequests(ATTACH)).slice(5), [16_000, 30_000, 30_000, 30_000]);
  assert.deepEqual([result.text, result.ended], ["ab", true]);
});

test("an unreachable server is reported with the turn id", async () => {
  const result = sendMessage(
    createScriptedClient({ [SEND]: failConnection, [STATUS]: failConnection }).sessions,
  );
  await advanceClock(32_000);
  assert.deepEqual([result.error.status, result.error.turnId], [0, "t"]);
});

test("a frame or heartbeat resets the retry count, but the preamble does not", async () => {
  const preamble = respondSse("retry: 1\n\n");
  const { sessions, getRequests } = createScriptedClient({
    [SEND]: respondSse(encodeText(1, "a")),
    [ATTACH]: [
      preamble,
      preamble,
      respondSse(encodeText(2, "b")),
      failConnection,
      respondSse(15_000, ":\n\n"),
      respondSse(encodeDone(3)),
    ],
  });
  const result = sendMessage(sessions);
  await advanceClock(20_000);
  assert.deepEqual(getIntervals(getRequests(ATTACH)), [500, 1000, 0, 500, 15_000]);
  assert.deepEqual(getCursors(getRequests(ATTACH)), ["1", "1", "1", "2", "2", "2"]);
  assert.ok(result.ended);
});

test("Retry-After delays a reconnect, and a permanent error ends it", async () => {
  const { sessions, getRequests } = createScriptedClient({
    [SEND]: respondSse(encodeText(1, "a")),
    [ATTACH]: [respondError(503, "x", { "Retry-After": "5" }), respondError(404)],
  });
  const result = sendMessage(sessions);
  await advanceClock(10_000);
  assert.deepEqual([getIntervals(getRequests(ATTACH)), result.error.status], [[5000], 404]);
});

test("the idle timeout triggers a reconnect, and heartbeats reset it", async () => {
  const heartbeats = Array(10).fill([2000, ":\n\n"]).flat();
  const { sessions, requests } = createScriptedClient({
    [SEND]: respondSseWithHeaders(
      { "Trioflux-Heartbeat-Seconds": "2" },
      encodeText(1, "a"),
      ...heartbeats,
      HANG,
    ),
    [ATTACH]: [waitForever, respondSse(encodeDone(2))],
  });
  const result = sendMessage(sessions);
  await advanceClock(31_000);
  assert.deepEqual(getIntervals(requests), [25_000, 5500]);
  assert.ok(requests[0].signal.aborted && result.ended);
});

test("a slow consumer does not trigger the idle timeout", async () => {
  const { sessions, requests } = createScriptedClient({
    [SEND]: respondSse(encodeText(1, "a"), encodeDone(2)),
  });
  const stream = sessions.stream("s", "hi");
  await stream.next();
  await advanceClock(60_000);
  assert.deepEqual([(await stream.next()).value.type, requests.length], ["done", 1]);
});

test("retries are unlimited while offline, and immediate on the online event", async () => {
  const response = (request) =>
    navigator.onLine ? respondSse(encodeDone(2))(request) : failConnection();
  const { sessions } = createScriptedClient({
    [SEND]: respondSse(encodeText(1, "a")),
    [ATTACH]: response,
    [STATUS]: failConnection,
  });
  setOnline(false);
  const result = sendMessage(sessions);
  await advanceClock(100_000);
  assert.deepEqual([result.ended, result.error], [false, null]);
  setOnline(true);
  network.dispatchEvent(new Event("online"));
  await advanceClock();
  assert.ok(result.ended);
});

test("the online event resets the retry count", async () => {
  const response = (request) =>
    Date.now() > 101_000 ? respondSse(encodeDone(2))(request) : failConnection();
  const { sessions } = createScriptedClient({
    [SEND]: respondSse(encodeText(1, "a")),
    [ATTACH]: response,
    [STATUS]: failConnection,
  });
  setOnline(false);
  const result = sendMessage(sessions);
  await advanceClock(100_000);
  setOnline(true);
  network.dispatchEvent(new Event("online"));
  await advanceClock(2000);
  assert.ok(result.ended);
});

test("a send that may be queued is retried beyond the limit", async () => {
  const { sessions } = createScriptedClient({
    [SEND]: [...Array(9).fill(failConnection), respondSse(encodeDone(5))],
    [STATUS]: respondJson({ status: "running", turn_id: "another" }),
  });
  const result = sendMessage(sessions);
  await advanceClock(92_000);
  assert.ok(result.ended);
});

test("the online event replaces a stalled connection", async () => {
  const result = sendMessage(
    createScriptedClient({
      [SEND]: respondSse(encodeText(1, "a"), HANG),
      [ATTACH]: respondSse(encodeDone(2)),
    }).sessions,
  );
  await advanceClock();
  network.dispatchEvent(new Event("online"));
  await advanceClock();
  assert.ok(result.ended);
});

test("a store_error with no id is terminal", async () => {
  const failure = { type: "error", event_id: null, payload: { code: "store_error" } };
  const { sessions, requests } = createScriptedClient({
    [SEND]: respondSse(encodeText(1, "a"), `data: ${JSON.stringify(failure)}\n\n`),
  });
  const result = sendMessage(sessions);
  await advanceClock(1000);
  assert.deepEqual([result.frames[1], result.ended, requests.length], [failure, true, 1]);
});

test("a reconnect at the last frame yields nothing", async () => {
  const result = collectFrames(
    createScriptedClient({ [ATTACH]: [failConnection, respondNoContent] }).sessions.reconnect(
      "s",
      "5",
    ),
  );
  await advanceClock();
  assert.deepEqual([result.frames, result.ended], [[], true]);
});

test("onState reports each connection state", async () => {
  const states = [];
  const { sessions } = createScriptedClient({
    [ATTACH]: [respondSseWithHeaders({ "Trioflux-Turn-Id": "t" }), respondSse(encodeDone(1))],
  });
  collectFrames(
    sessions.reconnect("s", null, null, {
      onState: (change) => states.push(change.state + change.turnId),
    }),
  );
  await advanceClock();
  assert.deepEqual(states, ["opent", "reconnectingt", "opent"]);
});
