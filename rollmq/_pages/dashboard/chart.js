"use strict";
// One metric's chart, drawn by uPlot, with a line for each run.

const FONT = "11px system-ui, sans-serif", FEW_POINTS = 30, TIP_LINES = 12;
const CAPTIONS = new Map([["steps_per_second", "mean so far"]]);

// The shortest labels that still tell every tick from the next.
function tickLabels(ticks) {
  const largest = Math.max(...ticks.map(Math.abs)), gap = ticks.length > 1 ? ticks[1] - ticks[0] : largest;
  const digits = Math.min(Math.max(Math.ceil(Math.log10(largest / gap)) + 2 || 1, 1), 15);
  const notation = largest >= 1e15 || largest < 1e-6 ? "scientific" : largest >= 1e4 && digits < 6 ? "compact" : "standard";
  const format = new Intl.NumberFormat("en", { notation, maximumSignificantDigits: digits });
  return ticks.map((tick) => tick ? format.format(tick).replace("E", "e") : "0");
}

// uPlot has no ticks for the values of a loss that has diverged or vanished, so it gets those in a unit of their size.
function unitFor(series, [start, stop]) {
  const sizes = series.map(({ points: [steps, values] }) => Math.max(0, ...values.filter((_, at) => start <= steps[at] && steps[at] <= stop).map(Math.abs)));
  const size = Math.max(0, ...sizes);
  return size > 1e12 || (size && size < 1e-4) ? 10 ** Math.max(Math.floor(Math.log10(size)), -300) : 1;
}

function paddedRange(low, high, isRate) {
  if (isRate && low === high && 0 <= low && high <= 1) [low, high] = [0, 1];
  const size = Math.max(Math.abs(low), Math.abs(high)), isFlat = high - low <= size * 1e-9;
  const pad = isFlat ? size / 10 || 1 : (high - low) / 16;
  return [low - pad, high + pad];
}

function nearestIndex(sorted, target) {
  let low = 0, high = sorted.length - 1;
  while (high - low > 1) {
    const middle = (low + high) >> 1;
    if (sorted[middle] < target) low = middle;
    else high = middle;
  }
  return target - sorted[low] <= sorted[high] - target ? low : high;
}

// A line's point that is nearest to a step, be it a number or not.
function nearestPoint({ points: [steps, values], nulls }, target) {
  const index = nearestIndex(steps, target), point = { step: steps[index], value: values[index] };
  const step = nulls[nearestIndex(nulls, target)];
  return !steps.length || Math.abs(step - target) < Math.abs(point.step - target) ? { step, value: NaN } : point;
}

const lastStep = ({ points: [steps], nulls }) => Math.max(steps.at(-1) ?? 0, nulls.at(-1) ?? 0);

class Chart {
  // `zoom` has `to(start, stop)` and `by(action, around)`, which hold for all charts.
  constructor(name, zoom) {
    Object.assign(this, { name, zoom, lines: [], range: [0, 1], unit: 1, plot: null, layout: "", pointedStep: null });
    this.last = make("b");
    this.box = make("div", { class: "plot", tabindex: 0, role: "application", "aria-label": `${name} by env steps`, "aria-describedby": "chart-help" });
    this.tip = make("div", { class: "tip", role: "status" });
    const caption = make("figcaption", {}, make("span", { title: name }, name), this.last, make("span", { class: "soft" }, CAPTIONS.get(name) ?? ""));
    this.figure = make("figure", { "data-name": name }, caption, this.box, this.tip);
    this.figure.chart = this;
    this.box.addEventListener("keydown", (event) => this.onKey(event));
    this.box.addEventListener("blur", () => this.pointAt(null));
    new ResizeObserver(() => this.box.clientWidth && this.plot?.setSize(this.size())).observe(this.box);
  }

  size() {
    return { width: this.box.clientWidth || 300, height: this.box.clientHeight || 180 };
  }

  // Each line has a `name`, a `style`, its `points` as [steps, values], the steps of its `nulls`, and any `raw` points
  // that were smoothed.
  show(lines, range) {
    Object.assign(this, { lines, range });
    const series = lines.flatMap((line) => [
      ...line.raw ? [{ points: line.raw, stroke: `${line.style.colour}40`, width: 1 }] : [],
      { points: line.points, stroke: line.style.colour, dash: line.style.dash, width: 1.5, marked: line.points[0].length <= FEW_POINTS },
    ]);
    const layout = JSON.stringify([theme("--soft"), series.map(({ points, ...look }) => look)]);
    this.unit = unitFor(series, range);
    const data = series.length ? uPlot.join(series.map(({ points: [steps, values] }) => [steps, values.map((value) => value / this.unit)])) : [[]];
    if (layout !== this.layout) {
      this.plot?.destroy();
      this.plot = new uPlot(this.options(series), data, this.box);
      this.layout = layout;
      this.listen(this.plot.over);
    }
    this.plot.setData(data);
    const only = lines.length === 1 && { ...lines[0], points: lines[0].raw ?? lines[0].points };
    setText(this.last, only && lastStep(only) <= range[1] ? number(nearestPoint(only, lastStep(only)).value) : "");
    queueMicrotask(() => this.pointAt(this.pointedStep));  // once uPlot has its new scales
  }

  options(series) {
    const axis = { stroke: theme("--soft"), font: FONT, gap: 4, ticks: { show: false }, grid: { stroke: theme("--rule"), width: 1 } };
    const widest = (plot, labels) => {
      plot.ctx.save();
      plot.ctx.font = FONT;
      const width = Math.max(30, ...(labels ?? []).map((label) => plot.ctx.measureText(label).width));
      plot.ctx.restore();
      return Math.ceil(width) + 10;
    };
    const stepsApart = (_, __, low, high) => high > 50 * (high - low) ? 110 : 60;  // a close view has long labels
    return {
      ...this.size(),
      padding: [8, 18, 0, 0],
      legend: { show: false },
      cursor: { y: false, points: { show: false }, drag: { setScale: false, dist: 6 }, bind: { dblclick: () => () => this.zoom.by("all") } },
      scales: { x: { time: false, range: () => this.range }, y: { range: (_, low, high) => paddedRange(low ?? 0, high ?? 0, /(^|\/)success_rate$/.test(this.name)) } },
      axes: [
        { ...axis, size: 22, space: stepsApart, values: (plot, ticks) => this.thoseThatFit(plot, ticks) },
        { ...axis, size: widest, space: 24, values: (plot, ticks) => plot.data[0].length ? tickLabels(ticks.map((tick) => tick * this.unit)) : [] },
      ],
      series: [{}, ...series.map(({ stroke, dash, width, marked }) =>
        ({ stroke, dash, width, spanGaps: true, points: { show: Boolean(marked), size: 5, fill: stroke } }))],
      hooks: { setSelect: [(plot) => this.onSelect(plot)], draw: [(plot) => this.markNulls(plot)] },
    };
  }

  inRange(steps) {
    return steps.filter((step) => this.range[0] <= step && step <= this.range[1]);
  }

  // A line passes over the steps at which its metric is not a number, so crosses on the axis show them.
  markNulls(plot) {
    plot.ctx.save();
    Object.assign(plot.ctx, { font: `bold ${14 * devicePixelRatio}px system-ui`, textAlign: "center", textBaseline: "middle" });
    for (const { nulls, style } of this.lines) {
      plot.ctx.fillStyle = style.colour;
      for (const step of this.inRange(nulls)) plot.ctx.fillText("×", plot.valToPos(step, "x", true), plot.bbox.top + plot.bbox.height);
    }
    plot.ctx.restore();
  }

  // A label that the chart's edge would cut is left out.
  thoseThatFit(plot, ticks) {
    const [low, high] = this.range, room = (tick) => 18 + (plot.width - 120) * (high - tick) / (high - low);
    return tickLabels(ticks).map((label, index) => 3.6 * label.length > room(ticks[index]) ? null : label);
  }

  listen(over) {
    const point = (event) => this.pointAt(this.plot.posToVal(event.clientX - over.getBoundingClientRect().left, "x"));
    over.addEventListener("pointerdown", point);
    over.addEventListener("pointermove", point);
    over.addEventListener("pointerleave", (event) => event.pointerType === "touch" || this.pointAt(null));
    over.addEventListener("pointercancel", () => this.pointAt(null));
  }

  onSelect(plot) {
    const { left, width } = plot.select;
    plot.setSelect({ width: 0, height: 0 }, false);
    if (width > 0) this.zoom.to(plot.posToVal(left, "x"), plot.posToVal(left + width, "x"));
  }

  onKey(event) {
    if (event.ctrlKey || event.metaKey || event.altKey || !this.plot) return;
    const steps = this.inRange([...new Set([...this.plot.data[0], ...this.lines.flatMap((line) => line.nulls)])]).sort((a, b) => a - b);
    const now = this.pointedStep === null ? steps.length : nearestIndex(steps, this.pointedStep), stride = event.shiftKey ? 20 : 1;
    const index = { ArrowLeft: now - stride, ArrowRight: now + stride, Home: 0, End: steps.length }[event.key];
    const action = { "+": "in", "=": "in", "-": "out", 0: "all" }[event.key];
    if (index !== undefined) this.pointAt(steps[Math.min(Math.max(index, 0), steps.length - 1)] ?? null);
    else if (action) this.zoom.by(action, this.pointedStep);
    else if (event.key === "Escape") this.pointAt(null);
    else return;
    event.preventDefault();
  }

  // Shows each line's nearest point. A run that ended before this step has none.
  pointAt(step) {
    if (step === null && this.pointedStep === null) return;
    this.pointedStep = step;
    const slack = (this.range[1] - this.range[0]) / 50;
    const found = this.lines.filter((line) => step !== null && (this.lines.length === 1 || step <= lastStep(line) + slack))
      .map((line) => ({ line, ...nearestPoint(line, step) }))
      .sort((a, b) => isNaN(a.value) - isNaN(b.value) || b.value - a.value);
    const rows = found.slice(0, TIP_LINES).map(({ line, step, value }) => make("div", {},
      paintSwatch(make("span", { class: "swatch" }), line.style), make("span", { class: "name" }, line.name),
      make("b", {}, number(value)), make("span", { class: "soft" }, `at ${number(step)}`)));
    if (found.length > TIP_LINES) rows.push(make("div", { class: "soft" }, `and ${found.length - TIP_LINES} lower`));
    if (rows.map((row) => row.textContent).join("") !== this.tip.textContent) this.tip.replaceChildren(...rows);
    const left = step === null ? -10 : this.plot.valToPos(step, "x");
    this.plot.setCursor({ left, top: 0 }, false);
    const centre = this.plot.over.offsetLeft + left, room = this.figure.clientWidth - this.tip.offsetWidth;
    this.tip.style.left = `${Math.max(Math.min(centre - this.tip.offsetWidth / 2, room), 0)}px`;
  }
}
