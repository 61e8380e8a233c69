import assert from "node:assert/strict";
import { test } from "node:test";
import {
  advanceClock, collectFrames, createScriptedClient, encodeDone, failConnection, respondError,
  respondJson, respondSse, SEND,
} from "./harness.js";

const CREATE = "POST /sessions";
const respond503 = (seconds) =>
  respondError(503, "unavailable", { "Retry-After": String(seconds) });
const getDelays = (requests) =>
  requests.slice(1).map((request, index) => (request.at - requests[index].at) / 1000);

test("a 503 is resent after Retry-After, at most seven times", async () => {
  const { sessions, requests } = createScriptedClient({ [SEND]: respond503(3) });
  const result = collectFrames(sessions.stream("s", "hi"));
  await advanceClock(45_000);
  assert.equal(result.error.status, 503);
  assert.deepEqual(getDelays(requests), [3, 3, 3, 3, 4, 8, 16]);
  assert.deepEqual(
    [...new Set(requests.map((request) => request.body.turn_id))],
    [result.error.turnId],
  );
});

test("a resend continues after the draining node has exited", async () => {
  const { sessions } = createScriptedClient({
    [SEND]: [respond503(1), respondError(502), failConnection, respondSse(encodeDone(1))],
  });
  const result = collectFrames(sessions.stream("s", "hi"));
  await advanceClock(5000);
  assert.deepEqual(result.types, ["done"]);
});

test("a Retry-After above the longest back-off is thrown", async () => {
  const { sessions, requests } = createScriptedClient({ [SEND]: respond503(31) });
  const result = collectFrames(sessions.stream("s", "hi"));
  await advanceClock();
  assert.deepEqual([result.error.retryAfterMs, requests.length], [31_000, 1]);
});

test("session creation is retried only after a 503 with Retry-After", async () => {
  const { sessions, requests } = createScriptedClient({
    [CREATE]: [respond503(2), respondJson({ id: "s" }), failConnection],
  });
  const created = sessions.create();
  await advanceClock(2000);
  assert.equal((await created).id, "s");
  await assert.rejects(sessions.create(), { status: 0 });
  assert.deepEqual(getDelays(requests), [2, 0]);
});
