// DOM helpers shared by the views.

import { stringifyJson } from "../client.js";

// Laying out more characters than this would block the page.
const MAX_DISPLAY_LENGTH = 200_000;

// Safari fires `compositionend` before the final `keydown`, which only keyCode 229 identifies.
export const isComposing = (event) => event.isComposing || event.keyCode === 229;

export const getElement = (id) => document.getElementById(id);

/** Returns a clone of the template `name`, and a function that finds its descendants. */
export function cloneTemplate(name) {
  const element = document.importNode(
    getElement(`${name}-template`).content.firstElementChild,
    true,
  );
  return [element, (selector) => element.querySelector(selector)];
}

export function createElement(tag, properties = {}) {
  return Object.assign(document.createElement(tag), properties);
}

/** Sets `text` only if it differs, so that a screen reader does not repeat it. */
export function setText(element, text) {
  if (element.textContent !== text) element.textContent = text;
}

/** Announces `text` to screen readers. A live transcript would be read token by token. */
export function announce(text) {
  getElement("announcer").replaceChildren(createElement("p", { textContent: text }));
}

export const formatJson = (value) =>
  typeof value === "string" ? value : stringifyJson(value, 2);

export function formatTruncated(value) {
  const text = formatJson(value) ?? "";
  const omittedLength = text.length - MAX_DISPLAY_LENGTH;
  return omittedLength > 0
    ? `${text.slice(0, MAX_DISPLAY_LENGTH)}\n… and ${omittedLength} more characters`
    : text;
}

/** Like `replaceChildren`, but a child that stays is not reinserted, and so keeps the focus. */
export function setChildren(parent, children) {
  const keptChildren = new Set(children);
  for (const child of [...parent.children]) if (!keptChildren.has(child)) child.remove();
  let next = parent.firstElementChild;
  for (const child of keptChildren) {
    if (child === next) next = next.nextElementSibling;
    else parent.insertBefore(child, next);
  }
}

/**
 * Updates `oldNodes`, the last children of `parent`, to equal `newNodes`, and returns the nodes in
 * use. Nodes are changed in place, which keeps the selection, the focus and scroll offsets.
 */
export function patchNodes(parent, oldNodes, newNodes) {
  for (const node of oldNodes.slice(newNodes.length)) node.remove();
  return newNodes.map((newNode, index) => {
    const node = oldNodes[index];
    if (!node) return parent.appendChild(newNode);
    if (!node.cloneNode().isEqualNode(newNode.cloneNode()) && !(node.data && newNode.data)) {
      node.replaceWith(newNode);
      return newNode;
    }
    if (node instanceof Text) {
      const [oldText, newText] = [node.data, newNode.data];
      let offset = 0;
      while (offset < oldText.length && oldText[offset] === newText[offset]) offset += 1;
      node.replaceData(offset, oldText.length, newText.slice(offset));
    } else if (node.tagName !== "BUTTON") {
      patchNodes(node, [...node.childNodes], [...newNode.childNodes]);
    }
    return node;
  });
}

/**
 * Replaces `view` with a form that has one text field. The form closes when it is cancelled, or
 * when `onSubmit(text)` returns anything but false. If that throws, the form displays the message.
 */
export function openInlineForm(view, { label, submitLabel, value = "", isMultiline, onSubmit }) {
  const [form, findChild] = cloneTemplate("inline-form");
  const field = createElement(isMultiline ? "textarea" : "input", { value, dir: "auto" });
  Object.assign(field, { ariaLabel: label, placeholder: label, required: true });
  const opener = document.activeElement;
  const closeForm = () => {
    const hadFocus = form.contains(document.activeElement);
    form.remove();
    view.hidden = false;
    if (hadFocus) opener.focus();
  };
  findChild(".primary").textContent = submitLabel;
  findChild(".cancel").onclick = closeForm;
  form.onkeydown = (event) => {
    if (event.key !== "Escape" || isComposing(event)) return;
    event.preventDefault();
    closeForm();
  };
  form.onsubmit = async (event) => {
    event.preventDefault();
    try {
      if ((await onSubmit(field.value)) !== false) closeForm();
    } catch (error) {
      findChild(".problem").textContent = error.message;
    }
  };
  form.prepend(field);
  view.after(form);
  view.hidden = true;
  field.focus();
  if (!isMultiline) field.select();
}

/** Returns a function that appends text to `node`, with one DOM update per animation frame. */
export function createTextAppender(node) {
  let pendingText = "";
  return (text) => {
    if (!pendingText) {
      requestAnimationFrame(() => {
        node.appendData(pendingText);
        pendingText = "";
      });
    }
    pendingText += text;
  };
}

export function copyOnClick(button, getText) {
  // The Clipboard API requires a secure context.
  if (!navigator.clipboard) return button.remove();
  button.onclick = async () => {
    await navigator.clipboard.writeText(getText());
    button.textContent = "Copied";
    setTimeout(() => (button.textContent = "Copy"), 1500);
  };
}
