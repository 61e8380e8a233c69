// A scripted `fetch` and a fake clock, for the SDK's unit tests.

import { afterEach, beforeEach, mock } from "node:test";
import { createClient } from "../../../../src/trioflux/web/static/sdk/client.js";

export * from "../../../../src/trioflux/web/static/sdk/client.js";

export const network = new EventTarget();
globalThis.addEventListener = network.addEventListener.bind(network);
globalThis.removeEventListener = network.removeEventListener.bind(network);
export const setOnline = (onLine) =>
  Object.defineProperty(globalThis, "navigator", { value: { onLine }, configurable: true });

beforeEach(() => {
  mock.timers.enable({ apis: ["setTimeout", "Date"] });
  setOnline(true);
});
afterEach(() => mock.timers.reset());

/** Advances the mock clock by `ms` in steps of 100 ms, running pending callbacks after each. */
export async function advanceClock(ms = 0) {
  for (let remainingMs = ms; ; remainingMs -= 100) {
    for (let i = 0; i < 10; i += 1) await new Promise(setImmediate);
    if (remainingMs <= 0) return;
    mock.timers.tick(Math.min(remainingMs, 100));
  }
}

export const encodeFrame = (id, type, payload) =>
  `id: ${id}\ndata: ${JSON.stringify({ type, event_id: String(id), payload })}\n\n`;
export const encodeText = (id, payload) => encodeFrame(id, "content", payload);
export const encodeDone = (id) => encodeFrame(id, "done", { reason: "complete", usage: null });

export const DISCONNECT = Symbol("the connection fails");
export const HANG = Symbol("the connection stays open");

/** A response that streams `steps`: encodeText, bytes, a delay in ms, DISCONNECT or HANG. */
export const respondSse = (...steps) => respondSseWithHeaders({}, ...steps);
export const respondSseWithHeaders =
  (headers, ...steps) =>
  () => {
    const remainingSteps = [...steps];
    const pull = async (controller) => {
      while (typeof remainingSteps[0] === "number")
        await new Promise((resolve) => setTimeout(resolve, remainingSteps.shift()));
      const step = remainingSteps.shift();
      if (step === HANG) await new Promise(() => {});
      else if (step === DISCONNECT) controller.error(new TypeError("terminated"));
      else if (step === undefined) controller.close();
      else controller.enqueue(typeof step === "string" ? new TextEncoder().encode(step) : step);
    };
    return new Response(new ReadableStream({ pull }, { highWaterMark: 0 }), { headers });
  };
export const respondJson = (body) => () => Response.json(body);
export const respondNoContent = () => new Response(null, { status: 204 });
export const respondError =
  (status, code = "x", headers = {}) =>
  () =>
    Response.json({ error: { code, message: `because of ${code}` } }, { status, headers });
export const failConnection = () => Promise.reject(new TypeError("fetch failed"));
export const waitForever = () => new Promise(() => {});

/** Creates a client whose `routes` return their responses in order, repeating the last one. */
export function createScriptedClient(routes, options = {}) {
  const requests = [];
  const fetch = async (url, init) => {
    const route = `${init.method} ${url.replace("http://server", "")}`;
    const body = typeof init.body === "string" ? JSON.parse(init.body) : init.body;
    const request = { ...init, route, body, rawBody: init.body, at: Date.now() };
    const previousCount = requests.filter((request) => request.route === route).length;
    requests.push(request);
    const responses = [routes[route] ?? respondError(404, "not_found")].flat();
    return responses[Math.min(previousCount, responses.length - 1)](request);
  };
  const client = createClient({ baseUrl: "http://server/", fetch, ...options });
  return {
    ...client,
    requests,
    getRequests: (route) => requests.filter((request) => request.route === route),
  };
}

/** Reads a stream in the background. */
export function collectFrames(stream) {
  const result = {
    frames: [],
    ended: false,
    error: null,
    get text() {
      return this.frames.map((frame) => (frame.type === "content" ? frame.payload : "")).join("");
    },
    get types() {
      return this.frames.map((frame) => frame.type);
    },
  };
  (async () => {
    for await (const item of stream) result.frames.push(item);
    result.ended = true;
  })().catch((error) => (result.error = error));
  return result;
}

export const SEND = "POST /sessions/s/stream";
export const ATTACH = "GET /sessions/s/stream";
export const RESUME = "POST /sessions/s/resume";
export const STOP = "POST /sessions/s/stop";
export const STATUS = "GET /sessions/s";
