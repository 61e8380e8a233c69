import assert from "node:assert/strict";
import { getEventListeners } from "node:events";
import { test } from "node:test";
import {
  advanceClock, ATTACH, classifyStreamError, collectFrames, createScriptedClient, encodeDone,
  encodeText, failConnection, HANG, network, respondJson, respondSse, RESUME, SEND, STOP,
  waitForever, withAbortTimeout,
} from "./harness.js";

const stopped = respondJson({ stopped: true });
const live = respondSse(encodeText(1, "a"), HANG);

for (const [phase, routes] of Object.entries({
  "waiting for headers": { [SEND]: waitForever },
  streaming: { [SEND]: live },
  "backing off": { [SEND]: respondSse(encodeText(1, "a")), [ATTACH]: failConnection },
})) {
  test(`an abort while ${phase} ends the loop and stops that turn`, async () => {
    const { sessions, requests, getRequests } = createScriptedClient({
      ...routes,
      [STOP]: stopped,
    });
    const controller = new AbortController();
    const result = collectFrames(sessions.stream("s", "hi", [], null, controller.signal));
    await advanceClock(2000);
    controller.abort("any reason");
    await advanceClock();
    assert.equal(classifyStreamError(result.error).kind, "abort");
    assert.ok(requests[0].signal.aborted);
    await advanceClock(40_000);
    assert.deepEqual(
      getRequests(STOP).map((request) => request.body),
      [{ turn_id: requests[0].body.turn_id }],
    );
    assert.equal(requests.at(-1).route, STOP);
  });
}

test("no frame follows an abort, and an abort stops a decision's turn", async () => {
  const routes = {
    [RESUME]: respondSse(encodeText(1, "a") + encodeText(2, "b"), HANG),
    [STOP]: stopped,
  };
  const { sessions, getRequests } = createScriptedClient(routes);
  const controller = new AbortController();
  const stream = sessions.resumeStream("s", "i", "approve", undefined, controller.signal);
  await stream.next();
  controller.abort();
  await assert.rejects(stream.next(), { name: "AbortError" });
  await advanceClock();
  assert.deepEqual(getRequests(STOP)[0].body, { turn_id: "i" });
});

test("an aborted reconnect, a break and an abort after the end send no stop", async () => {
  const { sessions, requests, getRequests } = createScriptedClient({
    [ATTACH]: live,
    [SEND]: [live, respondSse(encodeDone(1))],
  });
  const [reconnectController, lateController] = [new AbortController(), new AbortController()];
  const result = collectFrames(sessions.reconnect("s", null, reconnectController.signal));
  await advanceClock();
  reconnectController.abort();
  for await (const _ of sessions.stream("s", "hi")) break;
  for await (const _ of sessions.stream("s", "hi", [], null, lateController.signal))
    lateController.abort();
  await advanceClock();
  assert.deepEqual([result.error.name, getRequests(STOP)], ["AbortError", []]);
  assert.ok(requests.every((request) => request.signal.aborted));
  assert.deepEqual(getEventListeners(reconnectController.signal, "abort"), []);
});

test("a signal that is already aborted sends nothing", async () => {
  const { sessions, requests } = createScriptedClient({});
  const result = collectFrames(sessions.stream("s", "hi", [], null, AbortSignal.abort()));
  await advanceClock();
  assert.deepEqual([result.error.name, requests], ["AbortError", []]);
});

test("a stop is retried only with a turnId", async () => {
  const { sessions, requests } = createScriptedClient({
    [STOP]: [failConnection, failConnection, failConnection, stopped],
  });
  await assert.rejects(sessions.stop("s"), { status: 0 });
  const response = sessions.stop("s", "t");
  await advanceClock(500);
  assert.deepEqual([await response, requests.length], [{ stopped: true }, 4]);
});

test("the next send waits for the stop, and ends its back-off", async () => {
  const respondSlowly = () => new Promise((resolve) => setTimeout(() => resolve(stopped()), 300));
  const { sessions, getRequests } = createScriptedClient({
    [STOP]: [failConnection, failConnection, failConnection, respondSlowly],
    [SEND]: respondSse(encodeDone(1)),
  });
  sessions.stop("s", "t");
  await advanceClock(600);
  const result = collectFrames(sessions.stream("s", "next"));
  await advanceClock(2000);
  assert.deepEqual(
    [result.ended, getRequests(SEND)[0].at, getRequests(STOP).length],
    [true, 900, 4],
  );
});

test("a finished stream leaves no listener behind", async () => {
  const before = getEventListeners(network, "online").length;
  const { signal } = new AbortController();
  const { sessions } = createScriptedClient({
    [SEND]: [failConnection, failConnection, respondSse(encodeDone(1))],
  });
  const result = collectFrames(sessions.stream("s", "hi", [], null, signal));
  await advanceClock(500);
  assert.ok(result.ended);
  assert.deepEqual(getEventListeners(signal, "abort"), []);
  assert.ok(getEventListeners(network, "online").length <= before);
});

test("withAbortTimeout returns control from a wait that ignores its signal", async () => {
  const controller = new AbortController();
  const outcomes = [];
  const recordOutcome = (promise) => promise.catch((error) => outcomes.push(error.name));
  let inner;
  recordOutcome(withAbortTimeout(waitForever(), controller.signal));
  recordOutcome(withAbortTimeout((signal) => ((inner = signal), waitForever())));
  const result = collectFrames(
    withAbortTimeout(
      createScriptedClient({ [RESUME]: waitForever }).sessions.resumeStream("s", "i", "approve"),
    ),
  );
  controller.abort();
  await advanceClock(29_900);
  assert.deepEqual([outcomes, result.error], [["AbortError"], null]);
  await advanceClock(100);
  assert.deepEqual(
    [outcomes[1], result.error.name, inner.aborted],
    ["TimeoutError", "TimeoutError", true],
  );
  assert.equal(await withAbortTimeout(Promise.resolve(1)), 1);
});

test("withAbortTimeout does not time out an open stream with only heartbeats", async () => {
  const heartbeats = Array(3).fill([15_000, ":\n\n"]).flat();
  const { sessions } = createScriptedClient({
    [RESUME]: respondSse(...heartbeats, encodeText(1, "a"), ...heartbeats, encodeDone(2)),
  });
  const resume = (signal) => sessions.resumeStream("s", "i", "approve", null, signal);
  const countFrames = async (signal) => {
    let frames = 0;
    for await (const _ of resume(signal)) frames += 1;
    return frames;
  };
  const { signal } = new AbortController();
  const result = collectFrames(withAbortTimeout(resume()));
  const counts = Promise.all([
    withAbortTimeout(countFrames),
    withAbortTimeout(countFrames(signal), signal),
  ]);
  await advanceClock(91_000);
  assert.deepEqual(
    [result.types, await counts],
    [
      ["content", "done"],
      [2, 2],
    ],
  );
});
