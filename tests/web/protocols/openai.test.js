import assert from "node:assert/strict";
import OpenAI from "openai";
import { GREETING, SERVER, callControl, test } from "./harness.js";

const { completions } = new OpenAI({ baseURL: `${SERVER}/v1`, apiKey: "unused" }).chat;
const buildRequest = (content) => ({ model: "trioflux", messages: [{ role: "user", content }] });

test("text arrives exactly, streamed or not", async () => {
  assert.equal((await completions.create(buildRequest("hello"))).choices[0].message.content, GREETING);
  assert.equal(await completions.stream(buildRequest("hello")).finalContent(), GREETING);
});

test("a failure in mid-stream throws, as does a call that needs approval", async (key) => {
  await assert.rejects(completions.stream(buildRequest("fail")).done(), { code: "upstream_error" });
  await assert.rejects(completions.stream(buildRequest(`pay ${key}`)).done(), { code: "approval_required" });
});

test("closing the stream closes the model's socket", async (key) => {
  for await (const chunk of await completions.create({ ...buildRequest(`hold ${key}`), stream: true })) {
    if (chunk.choices[0].delta.content) break;
  }
  await callControl("closed", key);
});

for (const stream of [true, false]) {
  test(`runTools answers parallel client calls (stream: ${stream})`, async (key) => {
    const locate = { name: "locate", parameters: { type: "object" }, parse: JSON.parse, function: ({ city }) => `found ${city}` };
    const runner = completions.runTools({ ...buildRequest(`locate ${key}`), stream, tools: [{ type: "function", function: locate }] });
    assert.equal(await runner.finalContent(), "All settled.");
    assert.deepEqual(await callControl("results", key), ["found Oslo", "found Rome"]);
  });

  test(`a question is the completion's text (stream: ${stream})`, async () => {
    const request = buildRequest("ask");
    const { choices } = await (stream ? completions.stream(request).finalChatCompletion() : completions.create(request));
    assert.deepEqual([choices[0].message.content, choices[0].finish_reason], ["Which?\n- tea\n- gold", "stop"]);
  });
}
