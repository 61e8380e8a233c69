import assert from "node:assert/strict";
import { test } from "node:test";
import {
  advanceClock, ATTACH, collectFrames, createScriptedClient, encodeFrame, encodeText,
  failConnection, respondError, respondJson, respondNoContent, respondSse, respondSseWithHeaders,
  SEND, STATUS,
} from "./harness.js";

const CALLS = ["a", "b"].map((id) => ({ id, name: "look", arguments: {} }));
const TURN_FRAMES = [
  ["reasoning", "hm"],
  ["reasoning", "hm"],
  ["content", "😀 ha"],
  ["content", " ha"],
  ...CALLS.map((call) => ["turn.tool_call", call]),
  ...CALLS.map(({ id, name }) => ["turn.tool_result", { id, name, result: "found", status: "ok" }]),
  ["content", " ha"],
  ["content", " 第二"],
  ["content", " end"],
  ["done", { reason: "length", usage: null }],
].map(([type, payload], index) => ({ type, event_id: String(index + 3), payload }));
const ENDING = TURN_FRAMES.at(-1);
const ENCODED_FRAMES = TURN_FRAMES.slice(0, -1).map((frame) =>
  encodeFrame(frame.event_id, frame.type, frame.payload),
);
const [FULL_TEXT, LAST_MESSAGE] = ["😀 ha ha ha 第二 end", " ha 第二 end"];
const MESSAGES = [
  { role: "user", content: "hi" },
  { role: "assistant", content: "😀 ha ha", reasoning: "hmhm", tool_calls: CALLS, event_id: "8" },
  { role: "tool", content: "found", name: "look", tool_call_id: "a", event_id: "9" },
  { role: "tool", content: "found", name: "look", tool_call_id: "b", event_id: "10" },
  { role: "assistant", content: LAST_MESSAGE, event_id: "13" },
];
const ENDED_ROUTES = {
  [ATTACH]: respondError(410, "gone"),
  [STATUS]: respondJson({ status: "done", turn_id: "t" }),
};
for (let cursor = 0; cursor <= 14; cursor += 1) {
  const frames = TURN_FRAMES.filter((frame) => frame.event_id > cursor);
  for (const query of [`after=${cursor}`, `turn_id=t&after=${cursor}`]) {
    ENDED_ROUTES[`GET /sessions/s/turn?${query}`] = respondJson({
      ending: ENDING,
      messages: MESSAGES,
      frames,
    });
  }
}
const sendMessage = (sessions) =>
  collectFrames(sessions.stream("s", "hi", [], null, null, { turnId: "t" }));

test("a 410 after any frame completes the turn", async () => {
  for (let count = 0; count <= ENCODED_FRAMES.length; count += 1) {
    const responses = [respondSse(...ENCODED_FRAMES.slice(0, count)), respondError(410)];
    const result = sendMessage(
      createScriptedClient({ ...ENDED_ROUTES, [SEND]: responses }).sessions,
    );
    await advanceClock();
    const expected = TURN_FRAMES.map((frame, index) =>
      index < count ? frame : { ...frame, fromHistory: true },
    );
    assert.deepEqual([result.frames, result.ended], [expected, true]);
  }
});

test("an ended turn is completed after seven failed retries", async () => {
  const { sessions, getRequests } = createScriptedClient({
    ...ENDED_ROUTES,
    [SEND]: respondSse(...ENCODED_FRAMES.slice(0, 3)),
    [ATTACH]: failConnection,
  });
  const result = sendMessage(sessions);
  await advanceClock(32_000);
  assert.deepEqual(
    [result.text, result.types.at(-1), getRequests(ATTACH).length],
    [FULL_TEXT, "done", 7],
  );
});

test("an undelivered send does not return another turn", async () => {
  const result = collectFrames(
    createScriptedClient({ ...ENDED_ROUTES, [SEND]: failConnection }).sessions.stream("s", "new"),
  );
  await advanceClock(32_000);
  assert.deepEqual([result.frames, result.error.status], [[], 0]);
});

test("a turn is completed while a later turn is running", async () => {
  const { sessions } = createScriptedClient({
    ...ENDED_ROUTES,
    [SEND]: respondSse(...ENCODED_FRAMES.slice(0, 3)),
    [STATUS]: respondJson({ status: "running", turn_id: "next" }),
  });
  const result = sendMessage(sessions);
  await advanceClock();
  assert.deepEqual([result.text, result.frames.at(-1).payload], [FULL_TEXT, ENDING.payload]);
});

test("reconnect returns the text after its cursor", async () => {
  for (const [cursor, expected] of [
    [null, FULL_TEXT],
    ["2", FULL_TEXT],
    ["11", " 第二 end"],
  ]) {
    const result = collectFrames(
      createScriptedClient(ENDED_ROUTES).sessions.reconnect("s", cursor),
    );
    await advanceClock();
    assert.deepEqual([result.text, result.ended], [expected, true]);
  }
});

test("a turn stored by 0.1.0 replaces only the message containing the cursor", async () => {
  const turn = respondJson({ ending: ENDING, messages: MESSAGES, frames: null });
  for (const [cursor, expectedText, replaced, eventIds] of [
    [5, FULL_TEXT, ["hmhm", "😀 ha ha"], ["7", "8", "9", "10", "14"]],
    [8, LAST_MESSAGE, [], ["9", "10", "14"]],
    [10, LAST_MESSAGE, [], ["14"]],
    [11, LAST_MESSAGE, [LAST_MESSAGE], ["14"]],
  ]) {
    const { sessions } = createScriptedClient({
      ...ENDED_ROUTES,
      [`GET /sessions/s/turn?after=${cursor}`]: turn,
    });
    const result = collectFrames(sessions.reconnect("s", cursor));
    await advanceClock();
    assert.equal(result.text, expectedText);
    assert.deepEqual(
      result.frames.filter((frame) => frame.replaces).map((frame) => frame.payload),
      replaced,
    );
    assert.deepEqual(result.frames.map((frame) => frame.event_id).filter(Boolean), eventIds);
  }
});

test("the text of a malformed frame is skipped in history too", async () => {
  const steps = ENCODED_FRAMES.slice(0, 10).with(8, "id: 11\ndata: {\n\n");
  const result = sendMessage(
    createScriptedClient({ ...ENDED_ROUTES, [SEND]: respondSse(...steps) }).sessions,
  );
  await advanceClock();
  assert.equal(result.text, "😀 ha ha 第二 end");
});

test("a malformed terminal frame is fetched from history, not from the next turn", async () => {
  const respondForTurn = (id, ...steps) =>
    respondSseWithHeaders({ "Trioflux-Turn-Id": id }, ...steps);
  for (const next of [respondNoContent, respondForTurn("next", encodeText(15, "other"))]) {
    const first = respondForTurn("t", ...ENCODED_FRAMES, "id: 14\ndata: {\n\n");
    const result = sendMessage(
      createScriptedClient({ ...ENDED_ROUTES, [SEND]: first, [ATTACH]: next }).sessions,
    );
    await advanceClock();
    assert.deepEqual([result.text, result.types.slice(-2)], [FULL_TEXT, ["malformed", "done"]]);
  }
});
