"use strict";
// Numbers and times in words, and the small parts of the page.

const WHOLE = new Intl.NumberFormat("en", { maximumFractionDigits: 0 });
const FOUR_DIGITS = new Intl.NumberFormat("en", { maximumSignificantDigits: 4 });
const MOMENT = new Intl.DateTimeFormat("en", { month: "short", day: "numeric", hour: "2-digit", minute: "2-digit", second: "2-digit", hourCycle: "h23" });

function number(value) {
  if (typeof value !== "number") return value ?? "";
  const size = Math.abs(value);
  if (size && (size >= 1e15 || size < 1e-6)) return value.toExponential(3).replace(/\.?0+e/, "e");
  return (size >= 1000 ? WHOLE : FOUR_DIGITS).format(value);
}

const percent = (share) => `${Math.floor(100 * share + 1e-9)}%`;  // 100% only at the end
const counted = (count, noun) => `${number(count)} ${noun}${count === 1 ? "" : "s"}`;
const moment = (seconds) => Math.abs(seconds) < 1e12 ? MOMENT.format(1000 * seconds) : "";
const firstLine = (text) => text.split("\n", 1)[0];

function duration(seconds) {
  const units = [[86400, "d"], [3600, "h"], [60, "min"], [1, "s"]], whole = Math.max(Math.round(seconds), 0);
  const index = units.findIndex(([size]) => whole >= size), [size, name] = units.at(index);
  const next = index < 0 ? null : units[index + 1], rest = next ? Math.floor(whole % size / next[0]) : 0;
  return `${number(Math.floor(whole / size))} ${name}${rest ? ` ${rest} ${next[1]}` : ""}`;
}

// Gives `parent` a child for each item. An item keeps its child, which so keeps its focus, selection and scrolling.
function showEach(parent, items, keyOf, create, update) {
  const old = parent.childrenByKey ?? new Map(), keys = items.map(keyOf);
  parent.childrenByKey = new Map(keys.map((key, index) => [key, old.get(key) ?? create(items[index])]));
  for (const [key, child] of old) {
    if (parent.childrenByKey.has(key)) continue;
    child.remove();
    child.chart?.plot?.destroy();
  }
  let next = parent.firstElementChild;
  for (const child of parent.childrenByKey.values()) {
    if (child === next) next = next.nextElementSibling;
    else parent.insertBefore(child, next);
  }
  if (update) keys.forEach((key, index) => update(parent.childrenByKey.get(key), items[index]));
}

function showTerms(list, pairs) {
  showEach(list, pairs, ([term]) => term,
    ([term]) => make("div", { "data-name": term }, make("dt", {}, term), make("dd")),
    (node, [, text]) => setText(node.lastChild, text));
}

function makeBar(label) {
  return make("span", { class: "bar", role: "progressbar", "aria-label": label }, make("span"));
}

function setBar(bar, share) {
  bar.hidden = share == null;
  bar.firstChild.style.width = `${100 * (share ?? 0)}%`;
  bar.setAttribute("aria-valuenow", Math.floor(100 * (share ?? 0)));
}

// The first line, with the rest, such as a traceback, folded away.
function showLongText(parent, text) {
  const rest = text.slice(firstLine(text).length + 1);
  if (!parent.firstChild) parent.append(make("p"), make("details", {}, make("summary", { class: "soft" }, "Details"), make("pre")));
  setText(parent.firstChild, firstLine(text));
  setText(parent.lastChild.lastChild, rest);
  parent.lastChild.hidden = !rest;
}

const theme = (name) => getComputedStyle(document.documentElement).getPropertyValue(name).trim();

// Lines beyond the palette repeat its colours with dashes.
function lineStyle(index) {
  const colours = theme("--lines").split(" "), round = Math.floor(index / colours.length) % 3;
  return { colour: colours[index % colours.length], dash: [[], [8, 4], [2, 3]][round], border: ["solid", "dashed", "dotted"][round] };
}

function paintSwatch(swatch, style) {
  swatch.style.borderTopColor = style?.colour ?? "transparent";
  swatch.style.borderTopStyle = style?.border ?? "solid";
  return swatch;
}
