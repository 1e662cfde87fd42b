"use strict";
// What both pages need: making elements, and asking the server, with the token if it wants one.

const find = (selector) => document.querySelector(selector);

// Strings become text nodes, so no name of a host, a run or a metric is ever markup.
function make(tag, attributes = {}, ...children) {
  const node = document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.append(...children);
  return node;
}

// A text that has not changed is left alone, so that it stays selected.
function setText(node, text) {
  if (node.textContent !== text) node.textContent = text;
}

class NeedsToken extends Error {}
class Unreachable extends Error {}

const login = {
  token: "",
  onToken: () => {},
  words: make("p", { role: "alert" }),
  input: make("input", { id: "token", type: "password", autocomplete: "off", required: "" }),
  form: make("form", { id: "login", class: "card", hidden: "" }),
};
login.form.append(login.words, make("div", { class: "row" },
  make("label", { for: "token" }, "Token"), login.input, make("button", {}, "Continue")));
login.form.addEventListener("submit", (event) => {
  event.preventDefault();
  login.token = login.input.value;
  login.onToken();
});
find("h1").after(login.form);

async function ask(path, options = {}) {
  const token = login.token, headers = { "X-Requested-With": "rollmq", ...options.headers };
  // A header holds bytes, which are those of the token in UTF-8.
  if (token) headers.Authorization = `Bearer ${String.fromCharCode(...new TextEncoder().encode(token))}`;
  const url = new URL(path, location.origin + location.pathname);  // without any login that the address has
  const reply = await fetch(url, { signal: AbortSignal.timeout(60000), ...options, headers })
    .catch((cause) => Promise.reject(new Unreachable("", { cause })));
  const refused = reply.status === 401, wasHidden = login.form.hidden;
  if (token === login.token) {
    login.form.hidden = !refused;
    setText(login.words, token ? "The server does not take that token. Enter its ROLLMQ_TOKEN." : "Enter the server's ROLLMQ_TOKEN.");
    if (refused && wasHidden) login.input.focus();
  }
  if (refused) throw new NeedsToken();
  return reply;
}
