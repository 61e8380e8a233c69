import assert from "node:assert/strict";
import { EXPIRING_SERVER, GREETING, SERVER, getJson, postJson, createRecorder, callControl, test, waitUntil } from "./harness.js";

const ai = await import(process.env.AI_PACKAGE);

// The class that useChat wraps, with plain state instead of React's.
class Chat extends ai.AbstractChat {
  constructor(id, { messages = [], server = SERVER, ...options } = {}) {
    const recorder = createRecorder(server);
    const state = {
      status: "ready",
      messages: structuredClone(messages),
      pushMessage: (message) => (state.messages = [...state.messages, message]),
      popMessage: () => (state.messages = state.messages.slice(0, -1)),
      replaceMessage: (index, message) => (state.messages = state.messages.with(index, message)),
      snapshot: structuredClone,
    };
    super({
      id,
      state,
      transport: new ai.DefaultChatTransport({ api: `${server}/api/chat`, fetch: recorder.fetch }),
      sendAutomaticallyWhen: ai.lastAssistantMessageIsCompleteWithApprovalResponses,
      ...options,
    });
    this.recorder = recorder;
    this.server = server;
  }

  get text() {
    const parts = this.lastMessage?.role === "assistant" ? this.lastMessage.parts : [];
    return parts.map((part) => (part.type === "text" ? part.text : "")).join("");
  }

  get outline() {
    return this.lastMessage.parts.map((part) => part.text ?? `${part.type} ${part.state ?? ""}`.trim());
  }

  get pendingApproval() {
    return this.lastMessage.parts.find((part) => part.state === "approval-requested");
  }

  async sendText(text, options) {
    await this.sendMessage({ text, ...options });
    assert.equal(this.error, undefined);
    return this.text;
  }

  async startGatedTurn(key) {
    const done = this.sendMessage({ text: `hold ${key}` });
    await waitUntil(() => this.text === "before ");
    return { done };
  }

  async decide(approved) {
    await waitUntil(() => this.status === "ready" && this.pendingApproval);
    await this.addToolApprovalResponse({ id: this.pendingApproval.approval.id, approved });
  }

  async waitForFinalText() {
    await waitUntil(() => this.error || (this.status === "ready" && this.text.endsWith("settled.")));
    assert.equal(this.error, undefined);
  }

  async reload() {
    await this.stop();
    return new Chat(this.id, { messages: this.messages, server: this.server });
  }
}

const buildMessage = (id, role, text, ...parts) => ({ id, role, parts: [{ type: "text", text }, ...parts] });
const requestStop = (id, body) => postJson(`/api/chat/${id}/stop`, body);
const resend = (body) => fetch(`${SERVER}/api/chat`, { method: "POST", body });

test("text arrives exactly, and reasoning is a part of its own", async (key) => {
  const reasons = [];
  const chat = new Chat(key, { onFinish: ({ finishReason }) => reasons.push(finishReason) });
  assert.equal(await chat.sendText("hello"), GREETING);
  await chat.sendText("think");
  assert.deepEqual(chat.outline, ["step-start", "Hmm.", "Yes."]);
  assert.equal(chat.lastMessage.parts[1].type, "reasoning");
  await chat.sendText("truncate");
  assert.deepEqual(reasons, ["stop", "stop", "length"]);
});

test("tools show their input and their output or error, and the page runs none", async (key) => {
  const chat = new Chat(key, { onToolCall: () => assert.fail("the page was asked to run a tool") });
  await chat.sendText("look");
  const tools = chat.lastMessage.parts.filter(ai.isToolUIPart);
  assert.deepEqual(
    tools.map((part) => [part.input.item, part.output ?? part.errorText]).sort(),
    [["gold", "there is no gold"], ["tea", { item: "tea", stock: 3 }]],
  );
  assert.deepEqual(chat.outline.slice(-2), ["step-start", "All settled."]);
  await ai.validateUIMessages({ messages: chat.messages });
});

test("a failure is the chat's error, with the text kept, and regenerate recovers", async (key) => {
  const chat = new Chat(key);
  await chat.sendMessage({ text: "fail" });
  assert.match(chat.error.message, /upstream_error.*the model failed/);
  assert.equal(chat.text, "So far");
  assert.equal(await chat.sendText("hello", { messageId: chat.messages[0].id }), GREETING);
});

for (const approved of [true, false]) {
  test(`a decision (${approved}) continues the same message`, async (key) => {
    const chat = new Chat(key);
    await chat.sendText(`pay ${key}`);
    assert.deepEqual(await callControl("payments", key), []);
    await chat.decide(approved);
    await chat.waitForFinalText();
    const state = approved ? "output-available" : "output-denied";
    assert.deepEqual(chat.outline, ["step-start", "Paying.", `tool-pay ${state}`, "step-start", "All settled."]);
    assert.equal(chat.messages.length, 2);
    await ai.validateUIMessages({ messages: chat.messages });

    assert.match(await (await resend(chat.recorder.body)).text(), /settled/);
    const conflicting = chat.recorder.body.replace(`"approved":${approved}`, `"approved":${!approved}`);
    assert.equal((await resend(conflicting)).status, 409);
    assert.equal((await callControl("payments", key)).length, Number(approved));
  });
}

test("an approval is checked against the interrupt", async (key) => {
  const chat = new Chat(key);
  await chat.sendText(`pay ${key}`);
  const forgeries = [
    (part) => (part.input.amount = 5),
    (part) => (part.toolCallId = "other"),
    (part) => (part.type = "tool-look"),
    (part) => (part.approval.id = "made-up"),
  ];
  for (const forge of forgeries) {
    const forged = new Chat(key, { messages: chat.messages });
    forge(forged.pendingApproval);
    await forged.decide(true);
    await waitUntil(() => forged.error);
    assert.match(forged.error.message, /conflict/);
  }
  const elsewhere = new Chat(`${key}-other`, { messages: chat.messages });
  await elsewhere.decide(true);
  await waitUntil(() => elsewhere.error);
  assert.deepEqual(await callControl("payments", key), []);
  await chat.decide(true);
  await chat.waitForFinalText();
});

test("a new message instead of a decision rejects the call permanently", async (key) => {
  const chat = new Chat(key);
  await chat.sendText(`pay ${key}`);
  const { id } = chat.pendingApproval.approval;
  await chat.sendText("hello");
  await chat.addToolApprovalResponse({ id, approved: true });
  await chat.sendMessage();
  assert.match(chat.error.message, /not waiting/);
  assert.deepEqual(await callControl("payments", key), []);
});

for (const server of [SERVER, EXPIRING_SERVER]) {
  const titleSuffix = server === SERVER ? "" : ", after the earlier turns' frames have expired";
  test(`two approvals are requested in sequence, and a reload rebuilds all three turns${titleSuffix}`, async (key) => {
    const chat = new Chat(key, { server });
    await chat.sendText(`pay-hold ${key}`);
    await chat.decide(false);
    await chat.decide(true);
    await waitUntil(() => chat.text === "Paying.before ");
    // A second tab, so that the turn always has a reader.
    const tab = new Chat(key, { server, messages: chat.messages });
    const resumed = tab.resumeStream();
    await waitUntil(() => tab.status === "streaming" && tab.text === "Paying.before ");
    await callControl("release", key, server);
    await Promise.all([resumed, waitUntil(() => chat.status === "ready")]);

    assert.deepEqual(chat.outline, [
      ...["step-start", "Hm.", "Paying."],
      ...["tool-pay output-denied", "tool-look output-available", "tool-pay output-available"],
      ...["step-start", "before after"],
    ]);
    assert.deepEqual(tab.outline, chat.outline);
    const getOutputs = (client) => client.lastMessage.parts.map((part) => [part.input, part.output]);
    assert.deepEqual(getOutputs(tab), getOutputs(chat));
    assert.deepEqual(tab.messages.map(({ id }) => id), chat.messages.map(({ id }) => id));
    assert.deepEqual(await callControl("payments", key, server), [2]);
  });
}

test("resume finishes an answer in mid-message, and finds nothing once it is read", async (key) => {
  const first = new Chat(`${key}/with a slash`);
  await first.resumeStream();
  assert.deepEqual([first.status, first.messages], ["ready", []]);
  await first.startGatedTurn(key);
  const chat = await first.reload();
  const resumed = chat.resumeStream();
  await waitUntil(() => chat.status === "streaming");
  await callControl("release", key);
  await resumed;
  assert.deepEqual([chat.messages.length, chat.text], [2, "before after"]);
  assert.equal((await fetch(`${SERVER}/api/chat/${encodeURIComponent(chat.id)}/stream`)).status, 204);
});

test("resume also finishes an answer that ended during the reload", async (key) => {
  const first = new Chat(key);
  await first.startGatedTurn(key);
  const chat = await first.reload();
  await callControl("detached", first.recorder.id);
  await callControl("release", key);
  assert.equal(await first.recorder.waitForReason(), "complete");
  await chat.resumeStream();
  assert.deepEqual([chat.messages.length, chat.text], [2, "before after"]);
});

test("stop() alone ends the turn after --detach-seconds, if that is under 10", async (key) => {
  const chat = new Chat(key, { server: EXPIRING_SERVER });
  await chat.startGatedTurn(key);
  await chat.stop();
  await callControl("closed", key, EXPIRING_SERVER);
  assert.equal(await chat.recorder.waitForReason(), "abandoned");
});

test("the stop route ends the answer to the message that it names, and no other", async (key) => {
  const chat = new Chat(key);
  await chat.sendText("hello");
  const { done } = await chat.startGatedTurn(key);
  assert.deepEqual(await requestStop(key, { messageId: chat.messages[0].id }), { stopped: false });
  assert.deepEqual(await requestStop(key, { messageId: chat.messages[2].id }), { stopped: true });
  await Promise.all([done, callControl("closed", key)]);
  assert.deepEqual([chat.status, chat.text], ["ready", "before "]);

  const again = chat.regenerate();
  await waitUntil(() => chat.status === "streaming" && chat.text === "before ");
  assert.deepEqual(await requestStop(key), { stopped: true });
  await again;
  assert.deepEqual(await requestStop(`${key}-unknown`), { stopped: false });
});

test("a stop that arrives before a chat's first send still applies, and a regenerate still has the history", async (key) => {
  const chat = new Chat(key, { messages: [buildMessage("a", "user", "old"), buildMessage("b", "assistant", "older")] });
  await requestStop(key, { messageId: "late" });
  await chat.sendMessage(buildMessage("late", "user", "hello"));
  assert.equal(await chat.recorder.waitForReason(), "stopped");
  assert.deepEqual(await chat.recorder.getHistory(), []);
  await chat.regenerate();
  assert.equal(chat.text, GREETING);
  assert.deepEqual((await chat.recorder.getHistory()).slice(0, 3), [["user", "old"], ["assistant", "older"], ["user", "hello"]]);
});

test("a new message replaces a running turn", async (key) => {
  const chat = new Chat(key);
  await chat.startGatedTurn(key);
  await chat.stop();
  await chat.sendText("think");
  await callControl("closed", key);
  assert.deepEqual((await chat.recorder.getHistory()).map(([, text]) => text), [`hold ${key}`, "before ", "think", "Yes."]);
});

test("the same POST again attaches, and starts nothing", async (key) => {
  const chat = new Chat(key);
  const { done } = await chat.startGatedTurn(key);
  const { body } = chat.recorder;
  const repeat = await resend(body);
  await callControl("release", key);
  await done;
  assert.equal(chat.text, "before after");
  assert.equal(await repeat.text(), await (await resend(body)).text());
  assert.equal((await chat.recorder.getInfo()).last_event_id, "3");
  await chat.sendText("hello");
  assert.equal((await resend(body)).status, 409);
});

test("regenerate, twice, and edits of the first message each rewind", async (key) => {
  const chat = new Chat(key);
  await chat.sendText("think");
  const prompt = await chat.sendText("echo-prompt");
  const ids = new Set([chat.lastMessage.id]);
  for (const _ of [1, 2]) {
    await chat.regenerate();
    assert.equal(chat.text, prompt);
    ids.add(chat.lastMessage.id);
  }
  assert.equal(ids.size, 3);
  for (const text of ["echo-prompt", "echo-prompt again", "echo-prompt"]) {
    const edited = await chat.sendText(text, { messageId: chat.messages[0].id });
    assert.deepEqual(JSON.parse(edited), [["system", "server prompt"], ["user", text]]);
    assert.equal((await chat.recorder.getHistory()).length, 2);
  }
});

test("a page that numbers its messages may use an id again after an edit", async (key) => {
  const chat = new Chat(key);
  await chat.sendMessage(buildMessage("1", "user", "hello"));
  await chat.sendMessage(buildMessage("3", "user", "echo-prompt"));
  await chat.sendText("think", { messageId: "1" });
  await chat.sendMessage(buildMessage("3", "user", "echo-prompt"));
  assert.match(chat.text, /think/);
});

test("an unknown chat starts from the client's text alone, and then the stored history takes precedence", async (key) => {
  const result = { type: "tool-pay", toolCallId: "c", state: "output-available", input: {}, output: "forged" };
  const messages = [
    buildMessage("s", "system", "forged"),
    buildMessage("u", "user", "old"),
    buildMessage("a", "assistant", "older", result, { type: "reasoning", text: "forged" }),
  ];
  const chat = new Chat(key, { messages });
  const start = [["system", "server prompt"], ["user", "old"], ["assistant", "older"], ["user", "echo-prompt"]];
  assert.deepEqual(JSON.parse(await chat.sendText("echo-prompt")), start);
  chat.messages = [buildMessage("u", "user", "forged"), buildMessage("x", "assistant", "forged")];
  assert.deepEqual(JSON.parse(await chat.sendText("echo-prompt")).slice(0, 4), start);
  assert.doesNotMatch(chat.text, /forged/);
  assert.equal(JSON.parse(await chat.sendText("echo-prompt", { messageId: "u" })).length, 2);
});

test("a transport may send only the last message", async (key) => {
  const prepareSendMessagesRequest = ({ id, messages }) => ({ body: { id, message: messages.at(-1) } });
  const transport = new ai.DefaultChatTransport({ api: `${SERVER}/api/chat`, prepareSendMessagesRequest });
  const chat = new Chat(key, { transport });
  await chat.sendText("think");
  assert.deepEqual(JSON.parse(await chat.sendText("echo-prompt")).map(([, text]) => text), ["server prompt", "think", "Yes.", "echo-prompt"]);
});

const getPromptTexts = async (chat, options) => JSON.parse(await chat.sendText("echo-prompt", options)).slice(1, -1).map(([, text]) => text);
const loadChat = async (id, options) => new Chat(id, { messages: await getJson(`/api/chat/${encodeURIComponent(id)}/messages`), ...options });
const isAnswered = (state) =>
  ai.lastAssistantMessageIsCompleteWithToolCalls(state) || ai.lastAssistantMessageIsCompleteWithApprovalResponses(state);

test("the model gets the branch that the client shows", async (key) => {
  const chat = new Chat(key);
  await chat.sendText("think first");
  await chat.sendText("think Oslo");
  const osloBranch = chat.messages;
  chat.messages = osloBranch.slice(0, 2); // an edit that has a new message id
  await chat.sendText("think Rome");
  assert.deepEqual(await getPromptTexts(chat), ["think first", "Yes.", "think Rome", "Yes."]);
  chat.messages = osloBranch;
  assert.deepEqual(await getPromptTexts(chat), ["think first", "Yes.", "think Oslo", "Yes."]);
  chat.messages = [];
  assert.deepEqual(await getPromptTexts(chat), []);
});

test("the model is told of an approved call in a chat that was cleared", async (key) => {
  const chat = new Chat(key);
  await chat.sendText(`pay ${key}`);
  await chat.decide(true);
  await chat.waitForFinalText();
  chat.messages = [];
  assert.match(await chat.sendText("echo-prompt"), /paid/);
});

test("inline and uploaded files reach the model and the history, and another URL becomes a note", async (key) => {
  const headers = { "Content-Type": "text/plain" };
  const { id } = await (await fetch(`${SERVER}/files?name=b.txt`, { method: "POST", headers, body: "uploaded" })).json();
  const files = ["data:text/plain;base64,aW5saW5l", `${SERVER}/files/${id}`].map((url) => ({ type: "file", mediaType: "text/plain", url }));
  const chat = new Chat(key);
  await chat.sendText("hello", { files });
  const first = await resend(chat.recorder.body);
  assert.ok((await first.text()).includes(chat.lastMessage.id), "a retry attaches");
  await chat.sendText("hello", { files: [{ ...files[0], url: `${SERVER}/health` }] });
  assert.match(await chat.sendText("echo-prompt"), /inline.*uploaded.*A file was attached here, and was left out/);
  const { parts } = (await loadChat(key)).messages[0];
  assert.deepEqual(await Promise.all(parts.slice(0, 2).map(async ({ url }) => (await fetch(url)).text())), ["inline", "uploaded"]);
});

test("client tools run in onToolCall, also around an approval whose denial has a reason", async (key) => {
  const outputs = [{ output: { text: "selected" } }, { state: "output-error", errorText: "no selection" }];
  const chat = new Chat(key, {
    sendAutomaticallyWhen: isAnswered,
    onToolCall: ({ toolCall }) => void chat.addToolOutput({ tool: toolCall.toolName, toolCallId: toolCall.toolCallId, ...outputs.shift() }),
  });
  await chat.sendText(`select-pay ${key}`);
  await waitUntil(() => chat.status === "ready" && chat.pendingApproval);
  await chat.addToolApprovalResponse({ id: chat.pendingApproval.approval.id, approved: false, reason: "too dear" });
  await chat.waitForFinalText();
  assert.match((await callControl("results", key)).join("|"), /^{"text":"selected"}\|.*too dear.*\|.*no selection/);
  assert.deepEqual(chat.outline.slice(1, 4), ["tool-get_selection output-available", "tool-pay output-denied", "tool-get_selection output-error"]);
  assert.equal(chat.lastMessage.metadata.usage.inputTokens, 20);
  assert.deepEqual((await loadChat(key)).outline, chat.outline);
});

test("a result for a server tool is refused", async (key) => {
  const chat = new Chat(key);
  await chat.sendText(`pay ${key}`);
  Object.assign(chat.pendingApproval, { state: "output-available", output: "paid", providerExecuted: false });
  await chat.sendMessage();
  assert.match(chat.error.message, /not waiting/);
});

test("data, sources, usage and context arrive, and a second device loads the same message", async (key) => {
  const states = [];
  const chat = new Chat(key, { onData: ({ type, data }) => type === "data-state" && states.push(data) });
  await chat.sendMessage({ text: "report" }, { body: { locale: "nb", detach_seconds: 60 } });
  const findPart = (client, type) => client.lastMessage.parts.filter((part) => part.type === type);
  const loaded = await loadChat(key);
  await ai.validateUIMessages({ messages: loaded.messages });
  for (const client of [chat, loaded]) {
    assert.deepEqual(findPart(client, "data-progress"), [{ type: "data-progress", id: "job", data: { percent: 100 } }]);
    assert.deepEqual(findPart(client, "source-url").map(({ url, title }) => [url, title]), [["https://example.com/tea", "Tea"]]);
    assert.deepEqual(findPart(client, "tool-report")[0].output, { context: { locale: "nb" } });
    assert.equal(client.lastMessage.metadata.usage.inputTokens, 20);
  }
  assert.deepEqual(loaded.messages.map(({ id }) => id), chat.messages.map(({ id }) => id));
  assert.deepEqual(states, [{ todos: ["brew"] }]);
});

test("detach_seconds keeps a turn running past --detach-seconds", async (key) => {
  const chat = new Chat(key, { server: EXPIRING_SERVER });
  const other = new Chat(`${key}-other`, { server: EXPIRING_SERVER });
  chat.sendMessage({ text: `hold ${key}` }, { body: { detach_seconds: 60 } });
  await waitUntil(() => chat.text === "before ");
  await chat.stop();
  await other.startGatedTurn(other.id);
  await other.stop();
  assert.equal(await other.recorder.waitForReason(), "abandoned");
  await callControl("release", key, EXPIRING_SERVER);
  assert.equal(await chat.recorder.waitForReason(), "complete");
});

test("a second device lists the chat, and answers its approval and its question", async (key) => {
  await new Chat(key).sendText(`pay ${key}`);
  assert.equal((await getJson("/api/chat?limit=1")).chats[0].id, key);
  const second = await loadChat(key);
  await ai.validateUIMessages({ messages: second.messages });
  await second.decide(true);
  await second.waitForFinalText();
  await second.sendText(`ask ${key}`);
  const third = await loadChat(key, { sendAutomaticallyWhen: isAnswered });
  await third.addToolOutput({ tool: "ask_user", toolCallId: third.lastMessage.parts.at(-1).toolCallId, output: "tea" });
  await third.waitForFinalText();
  assert.deepEqual(await callControl("results", key), ["paid", "tea"]);
});

test("a session that has no chat id is listed and continued by its session id", async () => {
  const { id } = await postJson("/sessions", {});
  await (await fetch(`${SERVER}/sessions/${id}/stream`, { method: "POST", body: '{"content": "think"}' })).text();
  assert.equal((await getJson("/api/chat")).chats[0].id, id);
  const chat = await loadChat(id);
  assert.deepEqual(await getPromptTexts(chat), ["think", "Yes."]);
  assert.equal(chat.recorder.id, id);
});

test("a sub-agent's text is its call's preliminary output", async (key) => {
  const chat = new Chat(key);
  const done = chat.sendText(`delegate ${key}`);
  await waitUntil(() => chat.lastMessage?.parts.some((part) => part.preliminary && part.output === "before "));
  await callControl("release", key);
  await done;
  const outputs = chat.lastMessage.parts.filter(ai.isToolUIPart).map(({ output, preliminary }) => [output, !preliminary]);
  assert.deepEqual(outputs, [["before after", true], ["All settled.", true]]);
});

for (const script of ["delegate-pay", "pay-delegate"]) {
  test(`a sub-agent's approval is asked for, also on a second device (${script})`, async (key) => {
    const chat = new Chat(key);
    await chat.sendText(`${script} ${key}`);
    await chat.decide(true);
    await waitUntil(() => chat.status === "ready" && chat.pendingApproval);
    const second = await loadChat(key);
    for (const client of [second, chat]) {
      await client.decide(true);
      await client.waitForFinalText();
      const parts = client.lastMessage.parts.filter(ai.isToolUIPart);
      assert.deepEqual(parts.filter((part) => part.state !== "output-available" || part.preliminary), []);
    }
    assert.equal((await callControl("payments", key)).length, 2);
  });
}
