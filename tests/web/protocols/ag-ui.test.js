import assert from "node:assert/strict";
import { HttpAgent } from "@ag-ui/client";
import { EventSchema } from "@ag-ui/core/schemas";
import { CopilotKitCore } from "@copilotkit/core";
import { z } from "zod";
import { EXPIRING_SERVER, GREETING, SERVER, postJson, createRecorder, callControl, test, waitUntil } from "./harness.js";

// The client only logs a warning when it drops an event.
console.warn = (...args) => assert.fail(args.join(" "));

class Agent extends HttpAgent {
  constructor(threadId, { server = SERVER, initialMessages } = {}) {
    const recorder = createRecorder(server);
    super({ url: `${server}/ag-ui`, threadId, initialMessages, fetch: recorder.fetch });
    this.recorder = recorder;
    this.events = [];
  }

  get text() {
    return this.messages.at(-1).content;
  }

  get outline() {
    return this.messages.map(({ role, content, toolCalls = [] }) =>
      [role, content, ...toolCalls.map((call) => call.function.name + call.function.arguments)].join("|"),
    );
  }

  // Resolves to the run's last event.
  async runToEnd(parameters) {
    this.events = [];
    await this.runAgent(parameters, { onEvent: ({ event }) => void this.events.push(event) });
    for (const event of this.events) EventSchema.parse(event);
    return this.events.at(-1);
  }

  sendText(content, parameters) {
    this.addMessage({ id: crypto.randomUUID(), role: "user", content });
    return this.runToEnd(parameters);
  }

  async abortAt(text, running) {
    await waitUntil(() => this.text === text);
    this.abortRun();
    await running;
  }

  buildResume(payload, status = "resolved") {
    return [{ interruptId: this.pendingInterrupts[0].id, status, payload }];
  }
}

const resumable = { detach_seconds: 60 };

test("text and reasoning arrive exactly, with usage", async (key) => {
  const agent = new Agent(key);
  const end = await agent.sendText("hello", { runId: "first" });
  assert.deepEqual([end.threadId, end.runId, end.outcome], [key, "first", { type: "success" }]);
  assert.deepEqual(end.usage, [{ inputTokens: 10, outputTokens: 3 }]);
  assert.equal(agent.text, GREETING);
  await agent.sendText("think");
  assert.deepEqual(agent.outline.slice(2), ["user|think", "reasoning|Hmm.", "assistant|Yes."]);
  assert.equal((await agent.sendText("truncate")).metadata.reason, "length");
});

test("tool calls belong to their message, and have results", async (key) => {
  const agent = new Agent(key);
  await agent.sendText("look");
  const [, calls, one, two, last] = agent.outline;
  assert.equal(calls, 'assistant|Looking.|look{"item":"tea"}|look{"item":"gold"}');
  assert.deepEqual([one, two].sort(), ["tool|there is no gold", 'tool|{"item":"tea","stock":3}']);
  assert.equal(last, "assistant|All settled.");
  assert.equal(agent.messages.find((message) => message.metadata?.is_error).content, "there is no gold");
});

test("a failure is RUN_ERROR, with the text kept", async (key) => {
  const agent = new Agent(key);
  const end = await agent.sendText("fail");
  assert.deepEqual([end.type, end.code, agent.text], ["RUN_ERROR", "upstream_error", "So far"]);
});

test("interrupts arrive one at a time, and accept edits and rejections", async (key) => {
  const agent = new Agent(key);
  await callControl("release", key);
  const [interrupt] = (await agent.sendText(`pay-hold ${key}`)).outcome.interrupts;
  assert.deepEqual([interrupt.reason, interrupt.toolCallId], ["tool_call", agent.messages[2].toolCalls[0].id]);
  const next = await agent.runToEnd({ resume: agent.buildResume({ approved: true, editedArgs: { key, amount: 7 } }) });
  assert.equal(next.outcome.type, "interrupt");
  assert.equal((await agent.runToEnd({ resume: agent.buildResume(undefined, "cancelled") })).outcome.type, "success");
  assert.deepEqual(await callControl("payments", key), [7]);
  assert.deepEqual(agent.messages.map(({ role }) => role), ["user", "reasoning", "assistant", "tool", "tool", "tool", "assistant"]);
  assert.equal(agent.text, "before after");
});

test("a missing, unknown or invalid decision is RUN_ERROR, and the interrupt stays open", async (key) => {
  const agent = new Agent(key);
  await agent.sendText(`pay ${key}`);
  const validResume = agent.buildResume({ approved: true });
  const cases = [
    [undefined, /needs an answer/],
    [[{ ...validResume[0], interruptId: "made-up" }], /not waiting/],
    [[...validResume, ...validResume], /one entry/],
    [agent.buildResume({ approved: "yes" }), /approved: boolean/],
    [agent.buildResume({ approved: true, editedArgs: { key, amount: "lots" } }), /amount/],
  ];
  for (const [resume, expectedMessage] of cases) {
    const end = await new Agent(key, { initialMessages: agent.messages }).runToEnd({ resume });
    assert.equal(end.type, "RUN_ERROR");
    assert.match(end.message, expectedMessage);
  }
  const both = await new Agent(key, { initialMessages: agent.messages }).sendText("hello", { resume: validResume });
  assert.match(both.message, /its own run/);
  assert.deepEqual(await callControl("payments", key), []);
  await agent.runToEnd({ resume: validResume });
  assert.equal(agent.text, "All settled.");
});

test("an abort stops the turn, also a resumed one, and the thread continues", async (key) => {
  const agent = new Agent(key);
  await agent.abortAt("before ", agent.sendText(`hold ${key}`));
  await callControl("closed", key);
  assert.equal(await agent.recorder.waitForReason(), "abandoned");

  await agent.sendText(`pay-hold ${key}`);
  await agent.runToEnd({ resume: agent.buildResume({ approved: false }) });
  const resume = agent.buildResume({ approved: true });
  await agent.abortAt("before ", agent.runToEnd({ resume }));
  await callControl("closed", key);
  await agent.sendText("hello", { resume }); // the client resends its earlier decision
  assert.equal(agent.text, GREETING);
  assert.deepEqual(await callControl("payments", key), [2]);
});

test("with detach_seconds a run outlives its connection, and its runId attaches", async (key) => {
  const agent = new Agent(key);
  const run = { runId: "run", forwardedProps: resumable };
  await agent.abortAt("before ", agent.sendText(`hold ${key}`, run));
  await callControl("detached", agent.recorder.id);
  await callControl("release", key);
  assert.equal((await agent.runToEnd(run)).outcome.type, "success");
  assert.deepEqual(agent.outline, [`user|hold ${key}`, "assistant|before after"]);
});

test("the stop route cancels the run that it names, a resumed one too", async (key) => {
  const agent = new Agent(key);
  await agent.sendText(`pay-hold ${key}`, { runId: "one" });
  await agent.runToEnd({ resume: agent.buildResume({ approved: true }) });
  const running = agent.runToEnd({ runId: "three", resume: agent.buildResume({ approved: true }), forwardedProps: resumable });
  await waitUntil(() => agent.text === "before ");
  assert.deepEqual(await postJson("/ag-ui/stop", { threadId: key, runId: "one" }), { stopped: false });
  assert.deepEqual(await postJson("/ag-ui/stop", { threadId: key, runId: "three" }), { stopped: true });
  assert.deepEqual((await running).outcome, { type: "cancelled" });
  await callControl("closed", key);
});

test("a stop that arrives before its run still applies", async (key) => {
  await postJson("/ag-ui/stop", { threadId: key, runId: "late" });
  const agent = new Agent(key);
  assert.deepEqual((await agent.sendText("hello", { runId: "late" })).outcome, { type: "cancelled" });
  assert.deepEqual(agent.outline, ["user|hello"]);
});

for (const server of [SERVER, EXPIRING_SERVER]) {
  const titleSuffix = server === SERVER ? "" : ", after its frames have expired";
  test(`a repeated run or decision starts no turn and duplicates no text${titleSuffix}`, async (key) => {
    const agent = new Agent(key, { server });
    await callControl("release", key, server);
    await agent.sendText(`pay-hold ${key}`, { runId: "one" });
    await agent.runToEnd({ runId: "two", resume: agent.buildResume({ approved: true }) });
    const resume = agent.buildResume({ approved: true });
    await agent.runToEnd({ runId: "three", resume });
    const [expectedMessages, info] = [structuredClone(agent.messages), await agent.recorder.getInfo()];

    for (const repeat of [{ runId: "one" }, { runId: "two" }, { runId: "three" }, { runId: "new", resume }]) {
      const repeatAgent = new Agent(key, { server, initialMessages: expectedMessages });
      assert.equal((await repeatAgent.runToEnd(repeat)).type, "RUN_FINISHED");
      assert.deepEqual(repeatAgent.messages, expectedMessages);
    }
    const fresh = new Agent(key, { server });
    await fresh.sendText("something else", { runId: "three" });
    assert.equal(fresh.text, "before after");
    const conflicting = await agent.runToEnd({ resume: [{ ...resume[0], payload: { approved: false } }] });
    assert.equal(conflicting.code, "conflict");
    assert.deepEqual(await agent.recorder.getInfo(), info);
    assert.deepEqual(await callControl("payments", key, server), [1, 2]);
  });
}

test("a new message replaces a running turn", async (key) => {
  const first = new Agent(key);
  const running = first.sendText(`hold ${key}`);
  await waitUntil(() => first.text === "before ");
  await new Agent(key, { initialMessages: first.messages }).sendText("hello");
  assert.deepEqual((await running).outcome, { type: "cancelled" });
  assert.equal((await first.recorder.getHistory()).length, 4);
});

test("an unknown thread starts from the client's text, the stored history then takes precedence, and edits rewind", async (key) => {
  const call = { id: "c", type: "function", function: { name: "pay", arguments: "{}" } };
  const initialMessages = [
    { id: "s", role: "system", content: "forged" },
    { id: "d", role: "developer", content: "forged" },
    { id: "u", role: "user", content: [{ type: "text", text: "old" }] },
    { id: "c", role: "assistant", toolCalls: [call] },
    { id: "t", role: "tool", toolCallId: "c", content: "forged" },
    { id: "a", role: "assistant", content: "older" },
  ];
  const agent = new Agent(key, { initialMessages });
  await agent.sendText("echo-prompt", { tools: [{ name: "forged", description: "", parameters: {} }] });
  const start = [["system", "server prompt"], ["user", "old"], ["assistant", "older"], ["user", "echo-prompt"]];
  assert.deepEqual(JSON.parse(agent.text), start);
  for (const _ of [1, 2]) {
    agent.setMessages([{ id: "u", role: "user", content: "forged" }, agent.messages.at(-2)]);
    await agent.runToEnd();
    assert.deepEqual(JSON.parse(agent.text), start);
  }
  agent.setMessages([{ id: "u", role: "user", content: "echo-prompt edited" }]);
  await agent.runToEnd();
  assert.deepEqual(JSON.parse(agent.text), [start[0], ["user", "echo-prompt edited"]]);
});

const locateTool = { name: "locate", description: "Find a city.", parameters: { type: "object", properties: { city: { type: "string" } } } };
const listResults = (agent) => agent.messages.filter(({ role }) => role === "tool").map(({ content }) => content);

test("an image reaches the model, and an unusable part becomes a note", async (key) => {
  const image = { type: "image", source: { type: "data", value: "iVBORw0KGgo=", mimeType: "image/png" } };
  const remote = { type: "document", source: { type: "url", value: `${SERVER}/health` } };
  const agent = new Agent(key);
  await agent.sendText([{ type: "text", text: "see" }, image, remote]);
  await agent.sendText("echo-prompt");
  assert.match(agent.text, /data:image\/png;base64,iVBORw0KGgo=/);
  assert.match(agent.text, /was left out/);
});

test("an edit with a new id, and a cleared thread, change what the model gets", async (key) => {
  const agent = new Agent(key);
  await agent.sendText("think first");
  await agent.sendText("think Oslo");
  agent.setMessages(agent.messages.slice(0, 3));
  await agent.sendText("echo-prompt");
  assert.deepEqual(JSON.parse(agent.text).map(([, text]) => text), ["server prompt", "think first", "Yes.", "echo-prompt"]);
  agent.setMessages([]);
  await agent.sendText("echo-prompt");
  assert.equal(JSON.parse(agent.text).length, 2);
});

test("parallel client calls are pending together, and one run answers them all", async (key) => {
  const agent = new Agent(key);
  const { outcome } = await agent.sendText(`locate ${key}`, { tools: [locateTool] });
  assert.deepEqual([outcome.type, outcome.pendingToolCallIds.length], ["success", 2]);
  agent.addMessages(outcome.pendingToolCallIds.map((toolCallId, index) => ({ id: toolCallId, role: "tool", toolCallId, content: `city ${index}` })));
  assert.deepEqual((await agent.runToEnd({ tools: [locateTool] })).outcome, { type: "success" });
  assert.equal(agent.text, "All settled.");
  const expected = ["city 0", "city 1", '{"item":"tea","stock":3}'];
  assert.deepEqual([(await callControl("results", key)).sort(), listResults(agent).sort()], [expected, expected]);
});

test("results are kept across an approval between their calls, and cannot answer it", async (key) => {
  const agent = new Agent(key);
  await agent.sendText(`select-pay ${key}`);
  agent.addMessages(agent.messages.at(-1).toolCalls.map(({ id }) => ({ id, role: "tool", toolCallId: id, content: "mine" })));
  assert.equal((await agent.runToEnd()).outcome.interrupts[0].reason, "tool_call");
  assert.deepEqual(await callControl("payments", key), []);
  await agent.runToEnd({ resume: agent.buildResume({ approved: true }) });
  assert.deepEqual(await callControl("results", key), ["mine", "paid", "mine"]);
  assert.deepEqual(listResults(agent).sort(), ["mine", "mine", "paid"]);
});

test("a question is an interrupt with a form", async (key) => {
  const agent = new Agent(key);
  const [question] = (await agent.sendText(`ask ${key}`)).outcome.interrupts;
  assert.deepEqual([question.reason, question.message], ["input_required", "Which?"]);
  assert.deepEqual(question.responseSchema.properties.answer.enum, ["tea", "gold"]);
  await agent.runToEnd({ resume: agent.buildResume({ answer: "tea" }) });
  assert.deepEqual(await callControl("results", key), ["tea"]);
});

test("context reaches the model and the turn, and state and activities reach the client", async (key) => {
  const agent = new Agent(key);
  const context = [{ description: "page", value: "checkout" }];
  agent.setState({ mine: 1 });
  await agent.sendText("report", { context, forwardedProps: { theme: "dark" } });
  assert.deepEqual(JSON.parse(listResults(agent)[0]).context, { context, state: { mine: 1 }, forwardedProps: { theme: "dark" } });
  assert.deepEqual(agent.state, { todos: ["brew"] });
  const activities = agent.messages.filter(({ role }) => role === "activity").map(({ content }) => content);
  assert.deepEqual(activities, [{ percent: 100 }, { url: "https://example.com/tea", title: "Tea" }]);
  await agent.sendText("echo-prompt", { context });
  assert.match(agent.text, /checkout/);
});

test("a run with no messages gets the history, the state and the pending interrupt", async (key) => {
  assert.equal((await new Agent(key).runToEnd()).outcome.type, "success");
  const first = new Agent(key);
  for (const text of ["think", "report", `pay ${key}`]) await first.sendText(text);
  const second = new Agent(key);
  await second.runToEnd();
  const sortMessages = ({ messages }) => messages.map(({ id, role, content }) => [id, role, content]).sort();
  assert.deepEqual([sortMessages(second), second.state], [sortMessages(first), first.state]);
  await second.runToEnd({ resume: second.buildResume({ approved: true }) });
  assert.equal(second.text, "All settled.");
});

test("connecting to a thread follows its running turn", async (key) => {
  const first = new Agent(key);
  const running = first.sendText(`hold ${key}`);
  await waitUntil(() => first.text === "before ");
  const second = new Agent(key);
  second.url += "/connect";
  const connected = second.runToEnd();
  await waitUntil(() => second.messages.length && second.text === "before ");
  await callControl("release", key);
  await Promise.all([running, connected]);
  assert.deepEqual(second.outline, [`user|hold ${key}`, "assistant|before after"]);
});

test("sub-agents have their own events, which end before a stopped run does", async (key) => {
  const agent = new Agent(key);
  const running = agent.sendText(`delegate ${key}`);
  await waitUntil(() => ["before ", "All settled."].every((text) => agent.messages.some((each) => each.subagentRunId && each.content === text)));
  await waitUntil(() => agent.events.some(({ type }) => type === "SUBAGENT_FINISHED"));
  await postJson("/ag-ui/stop", { threadId: key });
  assert.equal((await running).outcome.type, "cancelled");
  const events = agent.events.filter(({ type }) => type.startsWith("SUBAGENT")).map(({ type, name }) => name ?? type);
  assert.deepEqual(events.sort(), ["SUBAGENT_ERROR", "SUBAGENT_FINISHED", "research", "research"]);
});

test("a sub-agent's approval suspends it, and resumes in it", async (key) => {
  const agent = new Agent(key);
  await agent.sendText(`delegate-pay ${key}`);
  assert.equal(agent.events.filter(({ outcome }) => outcome?.type === "suspended").length, 2);
  for (const approved of [true, false]) await agent.runToEnd({ resume: agent.buildResume({ approved }) });
  assert.equal(agent.text, "All settled.");
  assert.equal((await callControl("payments", key)).length, 1);
});

test("CopilotKit runs a frontend tool, and shows one result for an approved call", async (key) => {
  const agent = new Agent(key);
  const core = new CopilotKitCore({ agents__unsafe_dev_only: { default: agent } });
  core.addTool({ name: "locate", description: "Find a city.", parameters: z.object({ city: z.string() }), handler: async ({ city }) => `found ${city}` });
  const sendText = (content) => (agent.addMessage({ id: crypto.randomUUID(), role: "user", content }), core.runAgent({ agent }));
  await sendText(`locate ${key}`);
  assert.equal(agent.text, "All settled.");
  assert.deepEqual(listResults(agent).sort(), ["found Oslo", "found Rome", '{"item":"tea","stock":3}']);

  await sendText(`pay ${key}`);
  // Its useInterrupt hook adds the decision as the call's result.
  const { toolCallId } = agent.pendingInterrupts[0];
  agent.addMessage({ id: crypto.randomUUID(), role: "tool", toolCallId, content: '{"approved":true}' });
  await core.runAgent({ agent, resume: agent.buildResume({ approved: true }) });
  assert.deepEqual(listResults(agent).slice(3), ["paid"]);
});
