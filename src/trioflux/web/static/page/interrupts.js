// The cards that answer an interrupt: an approval, a question, or a tool that the page cannot run.

import { parseJson } from "../client.js";
import { cloneTemplate, createElement, formatJson, openInlineForm } from "./dom.js";

/**
 * Returns the card for `interrupt`. It calls `submit` with `{ decision, modifiedArgs, reason }`,
 * `{ result }` or `{ error }`.
 */
export function createInterruptCard({ kind, tool_call: call }, submit) {
  if (kind !== "client_tool") return createApprovalCard(call, submit);
  return (call.name === "ask_user" ? createQuestionCard : createUnsupportedCard)(call, submit);
}

function createApprovalCard(call, submit) {
  const [card, findChild] = cloneTemplate("approval");
  const editor = findChild("textarea");
  findChild(".name").textContent = call.name;
  findChild(".arguments").textContent = formatJson(call.arguments);

  findChild(".edit").onclick = () => {
    const isEditing = editor.hidden;
    editor.value = formatJson(call.arguments);
    editor.rows = Math.min(editor.value.split("\n").length + 1, 16);
    [editor.hidden, findChild(".arguments").hidden] = [!isEditing, isEditing];
    findChild(".edit").textContent = isEditing ? "Cancel edit" : "Edit";
    findChild(".problem").textContent = "";
    if (isEditing) editor.focus();
  };
  findChild(".reject").onclick = () => submit({ decision: "reject" });
  findChild(".explain").onclick = () =>
    openInlineForm(findChild(".choices"), {
      label: "Reason",
      submitLabel: "Reject",
      onSubmit: (reason) => submit({ decision: "reject", reason }),
    });
  findChild(".approve").onclick = () => {
    if (editor.hidden) return submit({ decision: "approve" });
    let modifiedArgs;
    try {
      modifiedArgs = parseJson(editor.value);
      if (!editor.value.trimStart().startsWith("{")) throw new Error("the value is not an object");
    } catch (error) {
      findChild(".problem").textContent = `The arguments must be a JSON object: ${error.message}`;
      return;
    }
    submit({ decision: "approve", modifiedArgs });
  };
  return card;
}

function createQuestionCard({ arguments: { question, choices } }, submit) {
  const [card, findChild] = cloneTemplate("ask");
  findChild("h3").textContent = formatJson(question);
  for (const choice of Array.isArray(choices) ? choices : []) {
    const onclick = () => submit({ result: choice });
    findChild(".choices").append(
      createElement("button", { textContent: formatJson(choice), dir: "auto", onclick }),
    );
  }
  findChild("form").onsubmit = (event) => {
    event.preventDefault();
    submit({ result: findChild("input").value });
  };
  return card;
}

function createUnsupportedCard({ name }, submit) {
  const [card, findChild] = cloneTemplate("unsupported");
  findChild(".name").textContent = name;
  findChild("button").onclick = () => submit({ error: "This client cannot run the tool." });
  return card;
}
