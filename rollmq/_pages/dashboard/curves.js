"use strict";
// All the charts: which there are, their common zoom and smoothing, and fetching their points.

const FIRST_METRICS = ["eval/mean_return", "eval/success_rate", "success_rate", "mean_return", "mean_length", "steps_per_second"];
const COUNTERS = ["iteration", "version"];
const MOST_AT_ONCE = 48;

class Curves {
  // `onChange` asks for a refresh.
  constructor(onChange) {
    Object.assign(this, { onChange, zoomed: null, end: 1, asked: "", problems: [], inView: new Set() });
    this.watcher = new IntersectionObserver((entries) => {
      for (const { target, isIntersecting } of entries) {
        this.inView[isIntersecting ? "add" : "delete"](target.chart.name);
        if (!target.isConnected) this.watcher.unobserve(target);
      }
      onChange();
    }, { rootMargin: "300px" });
    find("#smoothing").addEventListener("input", onChange);
    find("#more").addEventListener("toggle", onChange);
    for (const button of find("#zoom").children) button.addEventListener("click", () => this.by(button.dataset.zoom));
  }

  get range() {
    return this.zoomed ?? [0, this.end];
  }

  to(start, stop) {
    const span = Math.max(stop - start, 4), first = Math.max(Math.min(start, this.end - span), 0);
    this.zoomed = span < this.end ? [first, first + span] : null;
    this.onChange();
  }

  by(action, around = null) {
    const [start, stop] = this.range, span = stop - start, fixed = around ?? (start + stop) / 2;
    const scaled = (factor) => [fixed - factor * (fixed - start), fixed + factor * (stop - fixed)];
    const moved = (by) => [start + by, stop + by];
    this.to(...{ in: scaled(0.5), out: scaled(2), earlier: moved(-span / 2), later: moved(span / 2), all: [0, Infinity] }[action]);
  }

  // `runs` are those to draw, each with its `style`. Nothing is fetched while nothing has changed.
  async show(runs) {
    const smoothing = 2 ** find("#smoothing").value, words = smoothing > 1 ? counted(smoothing, "iteration") : "none";
    setText(find("#window"), words);
    find("#smoothing").setAttribute("aria-valuetext", words);
    for (const button of find("#zoom").children) button.setAttribute("aria-disabled", !this.zoomed && button.dataset.zoom !== "in");
    const isOpen = find("#more").open, zoomed = this.zoomed;
    const metrics = [...FIRST_METRICS, ...isOpen ? [...this.inView].sort().slice(0, MOST_AT_ONCE) : []];
    const query = new URLSearchParams([["runs", runs.map((run) => run.id).join(" ")], ["smoothing", smoothing],
      ...metrics.map((name) => ["metric", name]), ...this.zoomed ? [["start", this.zoomed[0]], ["stop", this.zoomed[1]]] : []]);
    const asked = JSON.stringify([`${query}`, isOpen, runs.map((run) => [run.metrics_stamp, run.name, run.style])]);
    if (asked === this.asked) return;
    const found = await askForJson(`curves?${query}`);
    Object.assign(this, { asked, problems: found.problems, end: found.end || 1 });
    find("#curves").hidden = !found.names.length;
    const others = found.names.filter((name) => !FIRST_METRICS.includes(name) && !COUNTERS.includes(name)).sort(NATURAL.compare);
    find("#more").hidden = !others.length;
    const draw = (figure, name) => {
      if (!metrics.includes(name)) return;
      const lines = runs.filter((run) => found.curves[name][run.id])
        .map((run) => ({ name: runs.length > 1 ? run.name : "", style: run.style, ...found.curves[name][run.id] }));
      figure.chart.show(lines, zoomed ?? [0, this.end]);
    };
    const watched = (name) => {
      const { figure } = new Chart(name, this);
      this.watcher.observe(figure);
      return figure;
    };
    showEach(find("#first"), FIRST_METRICS.filter((name) => found.names.includes(name)), String, (name) => new Chart(name, this).figure, draw);
    showEach(find("#others"), isOpen ? others : [], String, watched, draw);
  }
}
