// Helpers for the JavaScript tests. conftest.py defines the scripts that a message can name.
import { randomUUID } from "node:crypto";
import { test as nodeTest } from "node:test";

export const SERVER = process.env.SERVER;
// On this server, frames expire immediately and --detach-seconds is 0.2.
export const EXPIRING_SERVER = process.env.EXPIRING_SERVER;
export const GREETING = '第三 "a"\n\ndata: [DONE]\r\n\u2028🙂';

export const test = (name, body) => nodeTest(name, { timeout: 60_000 }, () => body(randomUUID()));
export const getJson = async (path, server = SERVER) => (await fetch(server + path)).json();
export const callControl = (action, key, server) => getJson(`/control/${action}/${key}`, server);

export async function postJson(path, body, server = SERVER) {
  return (await fetch(server + path, { method: "POST", body: JSON.stringify(body) })).json();
}

export async function waitUntil(condition) {
  const deadline = Date.now() + 30_000;
  while (!(await condition())) {
    if (Date.now() > deadline) throw new Error(`timed out waiting for ${condition}`);
    await new Promise((resolve) => setTimeout(resolve, 5));
  }
}

// Returns a fetch wrapper that records the chat's session id and the last request body.
export function createRecorder(server) {
  const recorder = {
    async fetch(url, init) {
      recorder.body = init.body ?? recorder.body;
      const response = await fetch(url, init);
      recorder.id = response.headers.get("Trioflux-Session-Id") ?? recorder.id;
      return response;
    },
    getInfo: () => getJson(`/sessions/${recorder.id}`, server),
    async getHistory() {
      const { messages } = await getJson(`/sessions/${recorder.id}/messages`, server);
      return messages.map(({ role, content }) => [role, content]);
    },
    async waitForReason() {
      await waitUntil(async () => (await recorder.getInfo()).ending);
      return (await recorder.getInfo()).ending.payload.reason;
    },
  };
  return recorder;
}
