"use strict";
// A table that can be sorted and filtered, and whose rows stay in place while the user works in it.

const FIRST_ROWS = 100, FEW_ROWS = 5;
const NATURAL = new Intl.Collator("en", { numeric: true });

class Table {
  // A column has a `title` and a `value` for each row. It may have `format`, or `create` and `update` for its cells.
  // One that has no value in any row is hidden.
  constructor(section, label, columns) {
    Object.assign(this, { columns, rows: [], listed: [], sorting: null, showsAll: false });
    this.filter = make("input", { type: "search", placeholder: "Filter", "aria-label": `Filter the ${label}` });
    this.heads = columns.map((column) => make("th", { scope: "col", class: column.text ? "text" : "" }, make("button", {}, column.title)));
    this.body = make("tbody");
    this.box = make("div", { class: "table", tabindex: 0, role: "region", "aria-label": label },
      make("table", {}, make("thead", {}, make("tr", {}, ...this.heads)), this.body));
    this.count = make("span");
    this.more = make("button", {}, "Show all");
    this.foot = make("p", { class: "soft" }, this.count, this.more);
    section.querySelector("h2").after(this.filter);
    section.append(this.box, this.foot);
    this.filter.addEventListener("input", () => this.draw(true));
    this.more.addEventListener("click", () => {
      this.showsAll = true;
      this.draw(false);
      this.box.focus();
    });
    this.heads.forEach((head, index) => head.firstChild.addEventListener("click", () => this.sortBy(index)));
  }

  show(rows) {
    this.rows = rows;
    const selection = getSelection(), isSelected = !selection.isCollapsed && selection.containsNode(this.body, true);
    this.draw(!(isSelected || this.body.matches(":hover, :focus-within")));
  }

  sortBy(index) {
    const column = this.columns[index];
    this.sorting = { column, sign: this.sorting?.column === column ? -this.sorting.sign : column.text ? 1 : -1 };
    this.heads.forEach((head) => head.removeAttribute("aria-sort"));
    this.heads[index].setAttribute("aria-sort", this.sorting.sign > 0 ? "ascending" : "descending");
    this.draw(true);
  }

  ordered(mayMove) {
    if (!mayMove) {
      const places = new Map(this.listed.map((row, index) => [row.id, index])), place = (row) => places.get(row.id) ?? places.size;
      return [...this.rows].sort((a, b) => place(a) - place(b));
    }
    if (!this.sorting) return this.rows;
    const { column, sign } = this.sorting;
    return [...this.rows].sort((first, second) => {
      const a = column.value(first), b = column.value(second);
      if (a == null || b == null) return (a == null) - (b == null);
      return sign * (typeof a === "string" ? NATURAL.compare(a, b) : a - b);
    });
  }

  draw(mayMove) {
    const words = this.filter.value.toLowerCase().split(" ").filter(Boolean);
    const matches = (row) => {
      const text = this.columns.filter((column) => column.text || column.searched).map((column) => column.value(row) ?? "").join(" ").toLowerCase();
      return words.every((word) => text.includes(word));
    };
    this.listed = this.ordered(mayMove).filter((row) => !words.length || matches(row));
    const shown = this.showsAll ? this.listed : this.listed.slice(0, FIRST_ROWS);
    const unused = this.columns.map((column) => !this.rows.some((row) => (column.value(row) ?? "") !== ""));
    this.heads.forEach((head, index) => head.hidden = unused[index]);
    showEach(this.body, shown, (row) => row.id,
      (row) => make("tr", {}, ...this.columns.map((column) => make("td", { class: column.text ? "text" : "" }, ...column.create?.(row) ?? []))),
      (line, row) => this.columns.forEach((column, index) => {
        const cell = line.cells[index], value = column.value(row);
        if (cell.hidden !== unused[index]) cell.hidden = unused[index];
        if (column.update) column.update(cell, row);
        else setText(cell, value == null ? "" : (column.format ?? number)(value));
      }));
    const isWhole = shown.length === this.rows.length, isShort = this.rows.length <= FEW_ROWS;
    setText(this.count, (isWhole ? "" : `${number(shown.length)} of `) + counted(this.rows.length, "row"));
    this.foot.hidden = isWhole && isShort;  // many browsers give no other sign of rows that are out of view
    this.more.hidden = shown.length === this.listed.length;
    this.filter.hidden = isShort && !words.length && document.activeElement !== this.filter;
  }
}
