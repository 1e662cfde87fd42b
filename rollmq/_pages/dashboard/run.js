"use strict";
// One run: its state and figures, its fleet, its events and its settings.

const isLive = (run) => run.state === "running" || run.state === "starting";
const ifKnown = (value, format) => value == null ? null : format(value);

const fleetTable = new Table(find("#fleet"), "workers, gateways and clients", [
  { title: "name", text: true, value: (row) => row.name },
  { title: "kind", text: true, value: (row) => row.kind },
  { title: "host", text: true, value: (row) => row.host },
  { title: "pid", searched: true, value: (row) => row.pid, format: String },
  { title: "slots", value: (row) => row.slots },
  { title: "version", value: (row) => row.version },
  { title: "steps", value: (row) => row.steps ?? row.used },
  { title: "steps/s", value: (row) => row.steps_per_second },
  { title: "dropped", value: (row) => row.dropped },
  { title: "silent for", value: (row) => row.silent_seconds, format: duration },
  { title: "memory", value: (row) => row.memory_bytes || null, format: (bytes) => `${WHOLE.format(bytes / 1e6)} MB` },
  { title: "restarts", value: (row) => row.restarts },
  { title: "note", text: true, value: noteOf },
]);

function noteOf(row) {
  if (row.restoring) return `Restoring ${counted(row.restoring, "env")}`;
  return row.reason ? `Most of its steps are dropped, because ${row.reason}` : row.ports?.map((port) => port.split("#")[0]).join(", ");
}

class RunView {
  constructor() {
    Object.assign(this, { id: null, events: [], eventsStamp: "", problems: [] });
    find("#progress").append(makeBar("Share done"));
    find("#only-warnings").addEventListener("change", () => this.showEvents());
  }

  async show(run, now) {
    find("#run").hidden = !run;
    const known = run?.id === this.id ? this.eventsStamp : "";
    const details = run ? await askForJson(`details?${new URLSearchParams({ run: run.id, events_stamp: known })}`) : { settings: {} };
    if (details.events || !known) {
      this.events = details.events ?? [];
      this.showEvents();
    }
    Object.assign(this, { id: run?.id, problems: details.problems ?? [] });
    this.eventsStamp = details.events || details.events_stamp === known ? details.events_stamp : "";
    if (run) this.showSummary(run, details.status, now);
    this.showFleet(details.status);
    find("#settings").hidden = !Object.keys(details.settings).length;
    showTerms(find("#settings dl"), Object.entries(details.settings));
  }

  showSummary(run, status, now) {
    const live = isLive(run), speed = run.present_steps_per_second;
    setText(find("#name"), run.name);
    setText(find("#state"), find("#state").dataset.state = run.state);
    setText(find("#when"), live || !run.time ? "" : `${run.state === "killed" ? "last seen " : ""}${moment(run.time)}, ${ago(now - run.time)}`);
    showLongText(find("#reason"), run.reason ?? "");
    setBar(find("#progress .bar"), run.share_done);
    const of = (unit) => run.target_unit === unit ? ` of ${number(run.target)}` : "";
    showTerms(find("#figures"), [
      ["done", ifKnown(run.share_done, percent)],
      ["time left", live && run.share_done != null ? ifKnown(run.seconds_left, duration) ?? "–" : null],
      ["steps/s now", live && run.share_done != null ? ifKnown(speed, number) ?? "–" : null],
      ["steps", number(run.steps ?? 0) + of("steps")],
      ["iteration", ifKnown(run.iteration ?? (of("iterations") ? 0 : null), (count) => number(count) + of("iterations"))],
      ["best evaluation", ifKnown(run.best_evaluation, number)],
      ["success rate", ifKnown(run.success_rate, percent)],
      ["mean return", ifKnown(run.mean_return, number)],
    ].filter(([, text]) => text !== null));
    setText(find("#waiting"), status?.stuck || status?.restoring ? `Waiting for ${status.waiting_for || "envs to be restored"}` : "");
    const warnings = this.events.filter((event) => event.warning && event.text !== run.reason), last = warnings.at(-1);
    find("#warning").hidden = !last;
    if (last) {
      setText(find("#warning a"), counted(warnings.length, "warning"));
      setText(find("#warning span"), `${warnings.length > 1 ? ". The last one" : ""}, ${ago(now - last.time)}: ${firstLine(last.text)}`);
    }
  }

  showFleet(status) {
    find("#fleet").hidden = !status;
    if (!status) return;
    setText(find("#limit"), status.limit_words);
    showEach(find("#shares"), Object.entries(status.time_shares), ([part]) => part,
      ([part]) => make("span", {}, makeBar(part), " ", make("span")),
      (node, [part, share]) => {
        setBar(node.firstChild, share);
        setText(node.lastChild, `${part} ${Math.round(100 * share)}%`);
      });
    const groups = { worker: status.workers, gateway: status.gateways, client: status.clients ?? [] };
    const counts = [
      ...Object.entries(groups).filter(([, rows]) => rows.length).map(([kind, rows]) => counted(rows.length, kind)),
      status.clients_omitted && `${counted(status.clients_omitted, "further client")} not listed`,
      counted(status.brokers.length, "broker"),
      status.slots && counted(status.slots, "slot"),
      status.slots_without_worker && `${number(status.slots_without_worker)} of them without a worker`,
      `weights of version ${number(status.version)}`,
    ];
    setText(find("#counts"), counts.filter(Boolean).join(", "));
    fleetTable.show(Object.entries(groups).flatMap(([kind, rows]) => rows.map((row) => ({ ...row, kind, id: `${kind} ${row.name}` }))));
  }

  showEvents() {
    find("#events").hidden = !this.events.length;
    const seen = new Map(), shown = this.events.filter((event) => event.warning || !find("#only-warnings").checked).map((event) => {
      const key = JSON.stringify(event.key ? [event.kind, event.key] : event);  // two may be alike in every field
      seen.set(key, (seen.get(key) ?? 0) + 1);
      return { ...event, id: `${seen.get(key)} ${key}` };
    });
    showEach(find("#events ol"), shown.reverse(), (event) => event.id,
      (event) => make("li", { "data-kind": event.kind }, make("span", { class: "soft" }),
        make("div", {}, make("div"), makeBar("Share done"), make("code"))),
      (item, event) => {
        const [text, bar, command] = item.lastChild.children, ended = { finished: "Finished. ", stopped: "Stopped. ", failed: "Failed. " };
        item.className = event.warning ? "warning" : "";
        setText(item.firstChild, `${moment(event.time ?? 0)}, step ${number(event.steps ?? 0)}`);
        const words = event.text.replace(event.command ?? "", "");  // which has a line of its own
        showLongText(text, (Object.hasOwn(ended, event.kind) ? ended[event.kind] : "") + words);
        setBar(bar, event.share < 1 ? event.share : null);
        setText(command, event.command ?? "");
        command.hidden = !event.command;
      });
  }
}

// By the minute, so that the line that says so can be selected.
function ago(seconds) {
  return seconds < 60 ? "just now" : `${duration(60 * Math.floor(seconds / 60))} ago`;
}
