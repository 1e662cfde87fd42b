"use strict";
// The page of `rollmq serve`. All that it shows comes from the API, so the page itself needs no token.

let policies, routes;
const chosenRoute = () => routes[find("#route").selectedIndex];
const entries = (pairs) => pairs.flatMap(([term, text]) => [make("dt", {}, term), make("dd", {}, text)]);
const withCode = (text) => text.split("`").map((part, index) => index % 2 ? make("code", {}, part) : part);
const quoted = (text) => `'${text.replaceAll("'", "'\\''")}'`;

async function guarded(work) {
  try {
    await work();
    setText(find("#notice"), "");
  } catch (error) {
    setText(find("#notice"), error instanceof NeedsToken ? "" : "The server does not answer.");
  }
}

async function load() {
  const api = await (await ask("openapi.json")).json();
  policies = await (await ask("policies")).json();
  if (routes) return;  // a new token leaves the user's request as it is
  routes = Object.entries(api.paths).flatMap(([path, methods]) => Object.entries(methods).map(([method, about]) =>
    ({ path, method: method.toUpperCase(), about, content: about.requestBody?.content["application/json"] })));
  const title = (route) => `${route.method} ${route.path}`;
  const fields = (route) => route.content ? ` Its fields are ${Object.keys(route.content.schema.properties).join(", ")}.` : "";
  find("#policy").append(...Object.keys(policies).map((name) => make("option", { value: name }, name)));
  find("#route").append(...routes.map((route) => make("option", {}, title(route))));
  find("#routes").append(...entries([
    ...routes.map((route) => [title(route), make("span", {}, ...withCode(route.about.description + fields(route)))]),
    ["GET /openapi.json", "The OpenAPI document, from which clients can be generated."],
  ]));
  find("main").hidden = false;
  choose();
}

function describe() {
  find("#description").replaceChildren(...entries(Object.entries(policies[find("#policy").value]).map(([key, value]) =>
    [key, make("code", {}, typeof value === "string" ? value : JSON.stringify(value))])));
}

function choose() {
  const name = find("#policy").value, route = chosenRoute();
  describe();
  find("#purpose").replaceChildren(...withCode(route.about.description));
  find("#body").hidden = !route.content;
  find("#body").value = route.content ? JSON.stringify(route.content["x-examples"][name]) : "";
  setText(find("#outcome"), "");
  setText(find("#answer"), "");
  showCommand();
}

function showCommand() {
  const route = chosenRoute(), url = new URL(route.path.slice(1), location.origin + location.pathname);
  const words = ["curl", quoted(url.href)];
  if (login.token) words.push('-H "Authorization: Bearer $ROLLMQ_TOKEN"');
  if (route.content) words.push("--data-raw", quoted(find("#body").value));
  setText(find("#curl"), words.join(" "));
}

async function send() {
  const route = chosenRoute(), started = performance.now();
  setText(find("#outcome"), "");
  setText(find("#answer"), "");
  const body = route.content && { body: find("#body").value, headers: { "Content-Type": "application/json" } };
  const reply = await ask(route.path.slice(1), { method: route.method, ...body }), text = await reply.text();
  setText(find("#outcome"), `${reply.status} ${reply.statusText}, after ${Math.round(performance.now() - started)} ms`);
  find("#outcome").className = reply.ok ? "" : "refused";
  setText(find("#answer"), text);
  policies = await (await ask("policies")).json();  // under --follow, newer weights may have answered
  describe();
}

find("#policy").addEventListener("change", choose);
find("#route").addEventListener("change", choose);
find("#body").addEventListener("input", showCommand);
find("#request").addEventListener("submit", (event) => {
  event.preventDefault();
  guarded(send);
});
login.onToken = () => guarded(load);
guarded(load);
