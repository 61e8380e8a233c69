// The views of attached files: uploads in the composer, and the files of a sent message.

import { files } from "./api.js";
import { cloneTemplate, createElement } from "./dom.js";
import { describeError } from "./errors.js";

const FILE_ID_PREFIX = "tf-file-";
// Not SVG, which can contain scripts.
const PREVIEW_TYPE = /^image\/(png|jpeg|gif|webp|avif)\b/;

function showPreview(image, blob) {
  if (!PREVIEW_TYPE.test(blob.type)) return;
  image.onload = image.onerror = ({ type }) => {
    image.hidden = type === "error";
    URL.revokeObjectURL(image.src);
  };
  image.src = URL.createObjectURL(blob);
}

function parseFileName(headers) {
  const disposition = headers.get("Content-Disposition") ?? "";
  const encodedName = /filename\*=UTF-8''([^;]+)/i.exec(disposition)?.[1];
  if (encodedName) return decodeURIComponent(encodedName);
  return /filename="?([^";]+)/.exec(disposition)?.[1] ?? "Attachment";
}

/** A file's chip. `id` is null until the file is uploaded. */
export class Attachment {
  id = null;
  name = "Attachment";
  hasFailed = false;
  #uploadController = new AbortController();

  /** With `onRemove`, the chip has a button that calls it. */
  constructor(onRemove = null) {
    [this.element, this.findChild] = cloneTemplate("attachment");
    this.findChild(".remove").hidden = !onRemove;
    this.findChild(".remove").onclick = () => {
      this.#uploadController.abort();
      onRemove(this);
    };
    this.findChild(".name").onclick = () => this.#download().catch(this.#showError);
  }

  async upload(file) {
    this.#setName(file.name);
    showPreview(this.findChild("img"), file);
    const progressBar = this.findChild("progress");
    progressBar.hidden = false;
    const onProgress = ({ loaded, total }) => (progressBar.value = total ? loaded / total : 1);
    try {
      const { signal } = this.#uploadController;
      this.id = (await files.upload(file, { onProgress, signal })).id;
      this.findChild(".name").disabled = false;
    } catch (error) {
      this.hasFailed = true;
      this.#showError(error);
    }
    progressBar.hidden = true;
  }

  /** Displays the uploaded file `id`. Only an image's body is read. */
  async load(id) {
    this.id = id;
    if (!id.startsWith(FILE_ID_PREFIX)) return this.#setName(id); // an application's own id
    this.#setName(this.name);
    try {
      const response = await files.get(id);
      this.#setName(parseFileName(response.headers));
      this.findChild(".name").disabled = false;
      if (PREVIEW_TYPE.test(response.headers.get("Content-Type")))
        showPreview(this.findChild("img"), await response.blob());
      else await response.body.cancel();
    } catch (error) {
      this.#showError(error);
    }
  }

  #setName(name) {
    this.name = this.findChild(".name").textContent = name;
    this.findChild(".remove").ariaLabel = `Remove ${name}`;
  }

  #showError = (error) => (this.findChild(".problem").textContent = describeError(error));

  async #download() {
    const blob = await (await files.get(this.id)).blob();
    // With its own type, an HTML file could open as a page of this origin.
    const href = URL.createObjectURL(new Blob([blob], { type: "application/octet-stream" }));
    createElement("a", { href, download: this.name }).click();
    setTimeout(() => URL.revokeObjectURL(href), 60_000);
  }
}

/** Returns the view of a user's message. */
export function createMessageView({ content, attachment_ids: attachmentIds }) {
  const [element, findChild] = cloneTemplate("message");
  findChild("p").textContent = content;
  for (const id of attachmentIds ?? []) {
    const attachment = new Attachment();
    findChild(".attachments").append(attachment.element);
    attachment.load(id);
  }
  return element;
}
