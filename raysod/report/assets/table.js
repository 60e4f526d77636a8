// A table that sorts and filters. Its columns and rows come from tables.py.

const FIRST_ROWS = 200;
const FILTERED_FROM = 6;
const collator = new Intl.Collator("en", { numeric: true });

class Table {
  /** `link` gives, for the text of a row's first cell, what a click on it does, or nothing. */
  constructor(host, { columns, rows, noun, marked }, link = () => null) {
    Object.assign(this, { rows, noun, link, marked: rows[marked], order: null, limit: FIRST_ROWS });
    this.columns = columns.map((column, index) => ({
      ...column,
      index,
      text: rows.some((row) => typeof row[index] === "string"),
    }));
    this.search = make("input", { type: "search", placeholder: "Filter", ariaLabel: "Filter" });
    this.menus = this.columns.filter((c) => c.choices.length).map((c) => [c, this.menu(c)]);
    this.extras = make("input", { type: "checkbox" });
    this.count = make("output");
    this.more = make("button", { className: "more", onclick: () => this.showAll() }, "Show all");
    this.table = make("table");
    const long = rows.length >= FILTERED_FROM;
    const filters = make(
      "div",
      { className: "filters", oninput: () => this.draw() },
      ...(long ? [this.search, ...this.menus.map(([, menu]) => menu)] : []),
      columns.some((c) => c.extra) ? make("label", {}, this.extras, " All columns") : null,
      long ? this.count : null,
    );
    host.append(filters, make("div", { className: "scroll" }, this.table, this.more));
    this.draw();
  }

  menu({ title, choices }) {
    const options = choices.map((choice) => make("option", {}, `${title}: ${choice}`));
    return make("select", { ariaLabel: title }, make("option", {}, `${title}: any`), ...options);
  }

  showAll() {
    this.limit = Infinity;
    this.draw();
  }

  sortBy(column) {
    const first = column.digits === null ? 1 : -1;
    this.order = { column, sign: this.order?.column === column ? -this.order.sign : first };
    this.draw();
    this.table.querySelector("[aria-sort] button").focus({ preventScroll: true });
  }

  chosen() {
    const matches = matcher(this.search.value);
    const rows = this.rows.filter(
      (row) =>
        matches(row.filter((cell) => typeof cell === "string").join(" ")) &&
        this.menus.every(
          ([{ index, choices }, { selectedIndex }]) =>
            !selectedIndex || row[index] === choices[selectedIndex - 1],
        ),
    );
    if (!this.order) return rows;
    const { column, sign } = this.order;
    const compare = column.text ? collator.compare : (a, b) => a - b;
    return rows.sort((first, second) => {
      const [a, b] = [first[column.index], second[column.index]];
      // Empty cells go last whichever way the rest run.
      return a === null || b === null ? (a === null) - (b === null) : sign * compare(a, b);
    });
  }

  draw() {
    const columns = this.columns.filter((column) => !column.extra || this.extras.checked);
    columns.forEach((column, place) => {
      const first = place > 0 && column.group !== columns[place - 1].group;
      column.className = `${column.text ? "text" : ""} ${first ? "first" : ""}`;
    });
    const rows = this.chosen();
    const lines = rows.slice(0, this.limit).map((row) => {
      const cells = columns.map((c) => make("td", { className: c.className }, this.cell(c, row)));
      return make("tr", { className: row === this.marked ? "marked" : "" }, ...cells);
    });
    const body = make("tbody");
    lines.forEach((line) => body.append(line));
    this.table.replaceChildren(this.head(columns), body);
    const shown = lines.length < this.rows.length ? `${fixed(lines.length, 0)} of ` : "";
    const cut = lines.length < rows.length;
    this.count.value = shown + counted(cut ? rows.length : this.rows.length, this.noun);
    this.more.hidden = !cut;
  }

  head(columns) {
    const groups = [];
    for (const { group, className } of columns) {
      if (groups.at(-1)?.textContent === group) groups.at(-1).colSpan += 1;
      else groups.push(make("th", { className: `group ${className}` }, group));
    }
    const titles = columns.map((column) => {
      const sorter = { title: column.help ?? "", onclick: () => this.sortBy(column) };
      const cell = make("th", { scope: "col", className: column.className });
      cell.append(make("button", sorter, column.title));
      if (this.order?.column === column) {
        cell.setAttribute("aria-sort", this.order.sign > 0 ? "ascending" : "descending");
      }
      return cell;
    });
    const above = groups.length > 1 ? make("tr", {}, ...groups) : null;
    return make("thead", {}, above, make("tr", {}, ...titles));
  }

  cell({ index, digits }, row) {
    const value = row[index];
    if (value === null) return "–";
    if (digits !== null || Number.isInteger(value)) return fixed(value, digits ?? 0);
    const onclick = index === 0 && this.link(value);
    return onclick ? make("button", { onclick }, value) : String(value);
  }
}
