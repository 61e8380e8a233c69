// Reads one turn with the browser SDK, and prints its length, CPU and wall time. See clients.py.

import { createClient } from "../src/trioflux/web/static/sdk/client.js";

const [baseUrl, content] = process.argv.slice(2);
const { sessions } = createClient({ baseUrl });
const { id } = await sessions.create();
const [wall, cpu] = [performance.now(), process.cpuUsage()];
let length = 0;
for await (const frame of sessions.stream(id, content)) {
  if (frame.type === "content") length += frame.payload.length;
}
const { user, system } = process.cpuUsage(cpu);
console.log(JSON.stringify([length, (user + system) / 1e6, (performance.now() - wall) / 1e3]));
