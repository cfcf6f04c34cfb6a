// Maps of one grid side by side, with one cursor and one zoom. A grid has:
//   rows, columns, width(row)    its size; a row may be short
//   rowTitle, columnTitle, rowName(row), columnName(column)
//   bands                        groups of rows, outermost first: {title, name(row), id(row)}
//   layers                       the maps: {title, shade(row, column), label(row, column),
//                                aside(row), marks: [{row, column}]}; a shade is a class of page.css
//   rank(row, column)            a block shows its cell of highest rank; FINDING or more is a fault
//   describe(row, column)        the exact values

const FINDING = 2;
/** A view up to this size has an element for each cell. A larger one is a canvas. */
const FINE = { rows: 24, columns: 48 };
/** The most blocks on a canvas: each is still a pixel wide on a phone. */
const BLOCKS = { rows: 96, columns: 160 };
const MOST_RINGS = 20;

const dark = matchMedia("(prefers-color-scheme: dark)");
const tooltip = element("div.tooltip");
const clamp = (value, low, high) => Math.max(low, Math.min(high, value));
const percent = (share) => `${100 * share}%`;

/** Round numbers among the `count` from `first`, about `most` of them at most. */
function ticks(first, count, most) {
  let step = 1;
  for (let i = 0; count / step > most; i++) step *= i % 3 === 1 ? 2.5 : 2;
  const from = Math.ceil(first / step);
  return range(Math.ceil((first + count) / step) - from).map((i) => (from + i) * step);
}

class HeatMap {
  constructor(grid, legend) {
    this.grid = grid;
    this.zoom = 0;
    this.cursor = { row: 0, column: 0 };
    this.view = this.viewAtCursor();
    this.readout = withAttributes(
      element(
        "p.readout",
        "Point at a cell for its exact values, or tab here and use the arrow keys.",
      ),
      { "aria-live": "polite" },
    );
    this.maps = withAttributes(element("div.maps"), {
      tabindex: 0,
      role: "application",
      "aria-label": `${grid.layers[0].title}: heat map. Arrow keys move, N goes to the next finding, plus and minus zoom.`,
    });
    this.maps.addEventListener("keydown", (event) => this.press(event));
    this.maps.addEventListener("focus", () => this.moveTo(this.cursor));
    this.next = this.button("Next finding", "n");
    this.closer = this.button("Zoom in", "+");
    this.further = this.button("Zoom out", "-");
    const controls = element("div.controls", this.next, !this.fine && [this.closer, this.further]);
    this.node = element(
      "figure",
      this.maps,
      legend,
      element("div.inspector", this.readout, controls),
    );
    dark.addEventListener("change", () => this.draw());
    this.draw();
    this.next.hidden = !this.blocks.ranks.some((rank) => rank >= FINDING);
  }

  get fine() {
    return this.view.rows <= FINE.rows && this.view.columns <= FINE.columns;
  }

  button(words, shortcut) {
    const button = withAttributes(element("button", words), { title: `Key: ${shortcut}` });
    button.addEventListener("click", () => this.act(shortcut));
    return button;
  }

  viewAtCursor() {
    const span = (all, least) => Math.max(Math.min(all, least), Math.ceil(all / 4 ** this.zoom));
    const start = (at, size, all) => clamp(at - (size >> 1), 0, all - size);
    const rows = span(this.grid.rows, FINE.rows);
    const columns = span(this.grid.columns, FINE.columns / 2);
    const top = start(this.cursor.row, rows, this.grid.rows);
    return { rows, columns, top, left: start(this.cursor.column, columns, this.grid.columns) };
  }

  inView({ row, column }) {
    const { top, left, rows, columns } = this.view;
    return row >= top && row < top + rows && column >= left && column < left + columns;
  }

  /** Each block shows its worst cell, so that a single wrong token is never averaged away. */
  pickBlocks() {
    const { grid, view } = this;
    const rows = Math.min(view.rows, BLOCKS.rows);
    const columns = Math.min(view.columns, BLOCKS.columns);
    const ranks = new Float64Array(rows * columns).fill(-1);
    const cells = new Array(rows * columns).fill(null);
    for (let row = view.top; row < view.top + view.rows; row++) {
      const line = Math.floor(((row - view.top) * rows) / view.rows) * columns;
      const end = Math.min(grid.width(row), view.left + view.columns);
      for (let column = view.left; column < end; column++) {
        const block = line + Math.floor(((column - view.left) * columns) / view.columns);
        const rank = grid.rank(row, column);
        if (!(rank > ranks[block])) continue;
        ranks[block] = rank;
        cells[block] = { row, column };
      }
    }
    return { rows, columns, ranks, cells };
  }

  /** Puts a node over the block that holds a cell. */
  place(node, { row, column }) {
    const { view, blocks } = this;
    const start = (offset, size, count) => percent(Math.floor((offset * count) / size) / count);
    return withStyle(node, {
      "--top": start(row - view.top, view.rows, blocks.rows),
      "--left": start(column - view.left, view.columns, blocks.columns),
    });
  }

  draw() {
    this.blocks = this.pickBlocks();
    withStyle(this.maps, { "--rows": this.blocks.rows, "--columns": this.blocks.columns });
    this.maps.classList.toggle("fine", this.fine);
    this.maps.replaceChildren(...this.grid.layers.map((layer, i) => this.map(layer, i === 0)));
    this.closer.disabled = this.fine;
    this.further.disabled = this.zoom === 0;
  }

  map(layer, first) {
    const { grid, view } = this;
    const plot = element(
      "div.plot",
      this.fine ? this.cells(layer) : this.canvas(layer),
      layer.marks
        ?.filter((cell) => this.inView(cell))
        .map((cell) => this.place(element("i.mark"), cell)),
      first && !this.fine && this.rings(),
      element("i.cursor"),
    );
    for (const type of ["pointermove", "pointerdown"]) {
      plot.addEventListener(type, (event) => this.point(event, plot));
    }
    plot.addEventListener("pointerleave", () => tooltip.remove());
    const rows = ticks(view.top, view.rows, this.fine ? FINE.rows : 10);
    const down = (words) =>
      rows.map((row) =>
        withStyle(element("span", words(row)), {
          top: percent((row - view.top + 0.5) / view.rows),
        }),
      );
    const across = ticks(view.left, view.columns, view.columns <= 12 ? 12 : 6).map((column) =>
      withStyle(element("span", grid.columnName(column)), {
        left: percent((column - view.left + 0.5) / view.columns),
      }),
    );
    const gutter = (kind, title, labels) =>
      element(`div.gutter.${kind}`, element("b", title), element("div.labels", labels));
    const merged = this.blocks.rows < view.rows || this.blocks.columns < view.columns;
    return element(
      first ? "div.map.first" : "div.map",
      element(
        "h3",
        layer.title,
        first && merged && element("small", " each block shows its worst cell"),
      ),
      element(
        "div.frame",
        first && grid.bands.map((band) => gutter("band", band.title, this.brackets(band))),
        withStyle(gutter("names", grid.rowTitle, down(grid.rowName)), {
          "--digits": String(grid.rows).length,
        }),
        element(
          "div.middle",
          element("div.across", across),
          plot,
          element("div.axis", grid.columnTitle),
        ),
        this.fine && layer.aside && this.aside(layer, rows),
      ),
    );
  }

  /** A few faulty cells on a large map are easy to miss, so each gets a ring. */
  rings() {
    const found = this.blocks.cells.filter((_, i) => this.blocks.ranks[i] >= FINDING);
    return found.length > MOST_RINGS
      ? []
      : found.map((cell) => this.place(element("i.ring"), cell));
  }

  aside(layer, rows) {
    return element(
      "div.aside",
      element("b", "w·N"),
      rows.map((row) => element("span", layer.aside(row))),
    );
  }

  brackets(band) {
    const { top, rows } = this.view;
    const starts = range(rows).filter((i) => i === 0 || band.id(top + i) !== band.id(top + i - 1));
    if (starts.length > BLOCKS.rows) return [element("span.many", "zoom in")];
    return starts.map((start, i) => {
      const share = ((starts[i + 1] ?? rows) - start) / rows;
      const bracket = element("span.bracket", share * FINE.rows >= 0.99 && band.name(top + start));
      return withStyle(bracket, { top: percent(start / rows), height: percent(share) });
    });
  }

  cells(layer) {
    return this.blocks.cells.map((cell) =>
      cell
        ? element(
            `span.cell.${layer.shade(cell.row, cell.column)}`,
            layer.label(cell.row, cell.column),
          )
        : element("span"),
    );
  }

  canvas(layer) {
    const { rows, columns, cells } = this.blocks;
    const canvas = withAttributes(element("canvas"), { width: columns, height: rows });
    const context = canvas.getContext("2d");
    const style = getComputedStyle(document.documentElement);
    const colours = {};
    cells.forEach((cell, i) => {
      if (!cell) return;
      const shade = layer.shade(cell.row, cell.column);
      context.fillStyle = colours[shade] ??= style.getPropertyValue(`--${shade}`);
      context.fillRect(i % columns, Math.floor(i / columns), 1, 1);
    });
    return canvas;
  }

  moveTo({ row, column }) {
    row = clamp(row, 0, this.grid.rows - 1);
    this.cursor = { row, column: clamp(column, 0, this.grid.width(row) - 1) };
    if (!this.inView(this.cursor)) this.redrawAtCursor();
    for (const node of this.maps.querySelectorAll(".cursor")) {
      this.place(node, this.cursor).classList.add("shown");
    }
    this.readout.textContent = this.grid.describe(row, this.cursor.column);
  }

  redrawAtCursor() {
    this.view = this.viewAtCursor();
    this.draw();
  }

  point(event, plot) {
    const { rows, columns, cells } = this.blocks;
    const box = plot.getBoundingClientRect();
    const block = (share, count) => clamp(Math.floor(share * count), 0, count - 1);
    const row = block((event.clientY - box.top) / box.height, rows);
    const cell = cells[row * columns + block((event.clientX - box.left) / box.width, columns)];
    if (cell) this.moveTo(cell);
    if (!cell || event.pointerType === "touch") return tooltip.remove();
    tooltip.textContent = this.readout.textContent;
    document.body.append(tooltip);
    const room = document.documentElement.clientWidth - tooltip.offsetWidth - 8;
    const below = event.clientY + 18 + tooltip.offsetHeight < innerHeight;
    withStyle(tooltip, {
      left: `${clamp(event.clientX + 14, 0, room)}px`,
      top: `${event.clientY + (below ? 18 : -18 - tooltip.offsetHeight)}px`,
    });
  }

  /** The first finding after the cursor, going round at the end. */
  nextFinding() {
    const { grid, cursor } = this;
    for (let i = 0; i <= grid.rows; i++) {
      const row = (cursor.row + i) % grid.rows;
      for (let column = i === 0 ? cursor.column + 1 : 0; column < grid.width(row); column++) {
        if (grid.rank(row, column) >= FINDING) return { row, column };
      }
    }
    return cursor;
  }

  zoomBy(steps) {
    if (steps > 0 ? !this.fine : this.zoom > 0) this.zoom += steps;
    this.redrawAtCursor();
    return this.cursor;
  }

  /** Does what a key asks for. False if it asks for nothing. */
  act(name) {
    const { row, column } = this.cursor;
    const target = {
      ArrowLeft: () => ({ row, column: column - 1 }),
      ArrowRight: () => ({ row, column: column + 1 }),
      ArrowUp: () => ({ row: row - 1, column }),
      ArrowDown: () => ({ row: row + 1, column }),
      PageUp: () => ({ row: row - FINE.rows, column }),
      PageDown: () => ({ row: row + FINE.rows, column }),
      Home: () => ({ row, column: 0 }),
      End: () => ({ row, column: Infinity }),
      n: () => this.nextFinding(),
      N: () => this.nextFinding(),
      "+": () => this.zoomBy(1),
      "=": () => this.zoomBy(1),
      "-": () => this.zoomBy(-1),
    }[name];
    if (target) this.moveTo(target());
    return Boolean(target);
  }

  press(event) {
    if (event.ctrlKey || event.metaKey || event.altKey || !this.act(event.key)) return;
    event.preventDefault();
    tooltip.remove();
  }
}
