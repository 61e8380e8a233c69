// The page's client, and sign-in. The modules that import this one run only once the user is known.
// A change of user reloads the page, so that no view or request outlives its user.

import { createClient, withAbortTimeout } from "../client.js";
import { getElement } from "./dom.js";
import { describeError } from "./errors.js";
import { baseUrl, clearItems, readItem, writeItem } from "./storage.js";

const RETRY_DELAY_MS = 2000;
const signOutChannel = new BroadcastChannel(`trioflux-sign-out ${baseUrl.pathname}`);

async function fetchUser(token) {
  const client = createClient({ baseUrl, getToken: () => token });
  return (await withAbortTimeout(client.getUser)).user;
}

function promptForToken() {
  const dialog = getElement("sign-in");
  const [form, input, errorElement] = dialog.querySelectorAll("form, input, .problem");
  if (readItem("user")) getElement("sign-in-title").textContent = "Your sign-in has expired";
  dialog.showModal();
  return new Promise((resolve) => {
    form.onsubmit = async (event) => {
      event.preventDefault();
      const token = input.value.trim().replace(/^Bearer\s+/i, "");
      const invalidMessage = "That token is not valid, or has expired. Check that it is complete.";
      if (/[^ -~]/.test(token)) return (errorElement.textContent = invalidMessage);
      try {
        const user = await fetchUser(token);
        input.value = errorElement.textContent = "";
        dialog.close();
        resolve({ user, token });
      } catch (error) {
        errorElement.textContent = error.status === 401 ? invalidMessage : describeError(error);
      }
    };
  });
}

async function signIn() {
  for (const token = readItem("token"); ; ) {
    try {
      return { user: await fetchUser(token), token };
    } catch (error) {
      getElement("startup").textContent = error.status === 401 ? "" : describeError(error);
      if (error.status === 401) return promptForToken();
      await new Promise((resolve) => setTimeout(resolve, RETRY_DELAY_MS));
    }
  }
}

function hidePage() {
  document.body.classList.add("locked");
  document.title = "trioflux";
}

function signOut() {
  hidePage();
  clearItems();
  location.replace(baseUrl);
}

/** Reloads into the sign-in prompt. The result never settles, so no request is repeated. */
function expireSignIn() {
  hidePage();
  writeItem("token", null);
  location.reload();
  return new Promise(() => {});
}

signOutChannel.onmessage = signOut;
addEventListener("pageshow", ({ persisted }) => persisted && location.reload());

const { user, token } = await signIn();
if (readItem("user") && readItem("user") !== user) {
  clearItems();
  history.replaceState(null, "", baseUrl);
}
writeItem("user", user);
writeItem("token", token);

getElement("startup").remove();
getElement("account").hidden = !user;
getElement("user").textContent = user;
getElement("sign-out").hidden = !token;
getElement("sign-out").onclick = () => {
  signOutChannel.postMessage(null);
  signOut();
};
document.body.classList.remove("locked");

export const { sessions, files, request } = createClient({
  baseUrl,
  getToken: () => token,
  refreshToken: expireSignIn,
});
