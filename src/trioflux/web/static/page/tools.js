// The view of a tool call with its result.

import { stringifyJson } from "../client.js";
import { cloneTemplate, formatTruncated } from "./dom.js";

const STATE_LABELS = {
  running: "Running",
  approval: "Needs approval",
  client_tool: "Needs an answer",
  ok: "Done",
  error: "Failed",
  rejected: "Rejected",
  not_run: "Not run",
  unknown: "Outcome unknown",
};

export class ToolView {
  /** The `Answer` of the sub-agent that runs this call, if any. */
  subagent = null;
  #isApproved = false;

  constructor(call) {
    [this.element, this.findChild] = cloneTemplate("tool");
    this.name = this.findChild(".name").textContent = call.name;
    this.#setArguments(call.arguments);
    this.setState("running");
  }

  /** Whether the call may have had an effect that the user would not want repeated. */
  get isUnsafeToRepeat() {
    if (this.state === "unknown" || (this.#isApproved && this.state !== "not_run")) return true;
    return [...(this.subagent?.tools.values() ?? [])].some((tool) => tool.isUnsafeToRepeat);
  }

  setState(state) {
    this.state = this.element.dataset.state = state;
    this.findChild(".state").textContent = STATE_LABELS[state];
    this.findChild(":scope > .warning").hidden = state !== "unknown";
  }

  setResult({ result, status }) {
    this.findChild(":scope > details > .outcome").hidden = false;
    this.findChild(":scope > details > .outcome pre").textContent = formatTruncated(result);
    this.setState(status);
  }

  setDecision(decision, modifiedArgs) {
    this.#isApproved = decision === "approve";
    if (modifiedArgs) this.#setArguments(modifiedArgs);
    if (this.state === "approval" || this.state === "client_tool")
      this.setState(decision === "reject" ? "rejected" : "running");
  }

  setSubagent(answer) {
    this.subagent = answer;
    this.findChild(".subagent").hidden = false;
    this.findChild(".subagent").append(answer.element);
  }

  #setArguments(values) {
    const summaryParts = Object.entries(values).map(
      ([name, value]) => `${name}: ${stringifyJson(value)}`,
    );
    this.findChild(".brief").textContent = summaryParts.join(", ").slice(0, 200);
    this.findChild(".arguments").textContent = formatTruncated(values);
  }
}
