"use strict";
// The list of runs, in which the user chooses those to draw and the one to look at.

const DRAWN_AT_FIRST = 10, MOST_DRAWN = 200;

class RunList {
  // `onChange` asks for a refresh.
  constructor(onChange) {
    Object.assign(this, { onChange, runs: [], chosen: null, shownId: null, styles: new Map(), problems: [] });
    this.table = new Table(find("#runs"), "runs", [
      { title: "run", text: true, value: (run) => run.name, create: (run) => this.controls(run.id), update: (cell, run) => this.update(cell, run) },
      { title: "state", text: true, value: (run) => run.state, update: (cell, run) => setText(cell, cell.dataset.state = run.state) },
      { title: "done", value: (run) => run.share_done, format: percent },
      { title: "time left", value: (run) => run.seconds_left, format: duration },
      { title: "steps/s now", value: (run) => run.present_steps_per_second },
      { title: "steps", value: (run) => run.steps },
      { title: "sweep's score", value: (run) => run.trial?.score },
      { title: "best evaluation", value: (run) => run.best_evaluation },
      { title: "success rate", value: (run) => run.success_rate, format: percent },
      { title: "mean return", value: (run) => run.mean_return },
      { title: "settings that differ", text: true, value: (run) => run.differences },
    ]);
    find("#draw-listed").addEventListener("click", () => this.choose(this.table.listed.map((run) => run.id)));
    find("#draw-none").addEventListener("click", () => this.choose([]));
  }

  controls(id) {
    const box = make("input", { type: "checkbox" }), button = make("button");
    box.addEventListener("change", () => this.choose([...this.styles.keys()].filter((other) => other !== id).concat(box.checked ? [id] : [])));
    button.addEventListener("click", () => {
      this.shownId = id;
      this.show(this.runs);
      this.onChange();
      find("#run").scrollIntoView({ block: "nearest" });
    });
    return [box, make("span", { class: "swatch" }), " ", button];
  }

  update(cell, run) {
    const [box, swatch, button] = cell.children;
    box.checked = this.styles.has(run.id);
    box.setAttribute("aria-label", `Draw ${run.name}`);
    paintSwatch(swatch, box.checked ? lineStyle(this.styles.get(run.id)) : null);
    setText(button, button.title = run.name);
    button.setAttribute("aria-current", run.id === this.shownId);
  }

  choose(ids) {
    this.chosen = ids;
    this.show(this.runs);
    this.onChange();
  }

  show(runs) {
    this.runs = [...runs].sort((a, b) => NATURAL.compare(a.name, b.name));
    // Until the user chooses: those that run, then a sweep's best, then the newest.
    const merit = (run) => run.trial?.merit ?? -Number.MAX_VALUE, time = (run) => isLive(run) ? 0 : run.time ?? 0;
    const ranked = [...this.runs].sort((a, b) => isLive(b) - isLive(a) || merit(b) - merit(a) || time(b) - time(a));
    const wanted = runs.length > 1 && this.chosen || ranked.slice(0, DRAWN_AT_FIRST).map((run) => run.id);
    this.problems = wanted.length > MOST_DRAWN ? [`Only the first ${MOST_DRAWN} of the chosen runs are drawn.`] : [];
    this.giveStyles(new Set(wanted.slice(0, MOST_DRAWN)));
    if (!this.shown) this.shownId = ranked[0]?.id;
    find("#runs").hidden = runs.length < 2;
    this.table.show(this.runs);
  }

  // A run keeps its colour for as long as it is drawn.
  giveStyles(ids) {
    this.styles = new Map([...this.styles].filter(([id]) => ids.has(id)));
    const taken = new Set(this.styles.values());
    let free = 0;
    for (const { id } of this.runs.filter((run) => ids.has(run.id) && !this.styles.has(run.id))) {
      while (taken.has(free)) free++;
      this.styles.set(id, free++);
    }
  }

  get shown() {
    return this.runs.find((run) => run.id === this.shownId);
  }

  get drawn() {
    return this.runs.filter((run) => this.styles.has(run.id)).map((run) => ({ ...run, style: lineStyle(this.styles.get(run.id)) }));
  }
}
