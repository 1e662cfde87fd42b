"use strict";
// Refreshes the page each second, and at once when the user changes what it shows.

class Refused extends Error {}

async function askForJson(path) {
  const reply = await ask(path);
  if (!reply.ok) throw new Refused(`${reply.status} ${reply.statusText}`);
  return reply.json();
}

let timer, isRefreshing = false, isWanted = false;
const runList = new RunList(refresh), runView = new RunView(), curves = new Curves(refresh);

async function draw() {
  const { title, now, notices, runs } = await askForJson("overview");
  setText(find("h1"), title ? `rollmq: ${title}` : "rollmq");
  runList.show(runs);
  const shown = runList.shown, isAlone = runs.length === 1;
  const lead = !isAlone ? "" : isLive(shown) && shown.share_done != null ? `${percent(shown.share_done)} ` : `${shown.state} `;
  document.title = lead + find("h1").textContent;
  // With several runs, their charts belong next to their list.
  const [upper, lower] = runs.length > 1 ? [find("#curves"), find("#run")] : [find("#run"), find("#curves")];
  if (upper.nextElementSibling !== lower) upper.after(lower);
  await Promise.all([runView.show(shown, now), curves.show(runList.drawn)]);
  const problems = [...notices, ...runList.problems, ...shown?.problems ?? [], ...runView.problems, ...curves.problems];
  return [...new Set(problems)].join("\n");
}

function causeOf(error) {
  if (error instanceof NeedsToken) return "The dashboard needs its token";
  if (error instanceof Unreachable) return "The dashboard's process does not answer";
  if (error instanceof Refused) return `The dashboard's process answered ${error.message}`;
  reportError(error);
  return `The page failed (${error})`;
}

async function refresh() {
  isWanted = isRefreshing;
  if (isRefreshing) return;
  isRefreshing = true;
  clearTimeout(timer);
  try {
    setText(find("#notice"), await draw());
    document.body.classList.remove("stale");
  } catch (error) {
    setText(find("#notice"), `${causeOf(error)}, so these figures are old.`);
    document.body.classList.add("stale");
  }
  isRefreshing = false;
  timer = setTimeout(refresh, isWanted ? 0 : document.hidden ? 10000 : 1000);
}

login.onToken = refresh;
document.addEventListener("visibilitychange", refresh);
matchMedia("(prefers-color-scheme: dark)").addEventListener("change", refresh);
refresh();
