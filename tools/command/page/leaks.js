// A panel of leaks. Any value other than exactly zero is a leak, so even the palest shade stands out.

const leakShade = (size) => `leak${size >= 1e-1 ? 4 : size >= 1e-3 ? 3 : size >= 1e-6 ? 2 : 1}`;

/**
 * A map of gradient sizes. `role(row, column)` is "own" or "declared" where a size is allowed, and
 * `reaches(row, column)` says in words what the cell measures.
 */
function leakMap({ title, size, role, reaches, declared, ...grid }) {
  const shade = (row, column) =>
    size(row, column) === 0 ? "zero" : (role(row, column) ?? leakShade(size(row, column)));
  const legend = element(
    "figcaption.legend",
    key("zero", "exactly 0"),
    ramp(
      "leak, over the gradient on its own tokens",
      ["leak1", "leak2", "leak3", "leak4"],
      ["> 0", "1e-6", "0.001", "0.1", "more"],
    ),
    key("own", "own tokens"),
    declared && key("declared", "declared"),
  );
  const judged = { own: "its own tokens", declared: "as declared" };
  return new HeatMap(
    {
      ...grid,
      width: () => grid.columns,
      layers: [
        {
          title,
          shade,
          label: (row, column) => rounded(size(row, column), size(row, column) < 0.01 ? 1 : 2),
        },
      ],
      rank: (row, column) =>
        size(row, column) === 0 ? 0 : role(row, column) ? 1 : FINDING + size(row, column),
      describe(row, column) {
        const value = size(row, column);
        return `${reaches(row, column)}: ${value === 0 ? "exactly 0" : `${value}, ${judged[role(row, column)] ?? "a leak"}`}.`;
      },
    },
    legend,
  ).node;
}

/** The matrix, with two more columns for a sequence's own future and for padding. */
function sequenceLeaks(panel) {
  const count = panel.lengths.length;
  const extra = [
    { name: "future", words: "its own future tokens", sizes: panel.future },
    { name: "pad", words: "padding", sizes: panel.padding },
  ].filter(({ sizes }) => sizes);
  const declared = range(count).map((i) => new Set(panel.declared?.[i]));
  return {
    title: "Where each loss sends its gradient",
    rows: count,
    columns: count + extra.length,
    rowTitle: "loss of",
    columnTitle: ["into sequence", ...extra.map(({ name }) => name)].join(", then "),
    rowName: String,
    columnName: (column) => extra[column - count]?.name ?? String(column),
    bands: [],
    extra,
    declared: declared.some((sources) => sources.size > 0),
    size: (row, column) =>
      column < count ? panel.matrix[row][column] : extra[column - count].sizes[row],
    role: (row, column) => (row === column ? "own" : declared[row].has(column) ? "declared" : null),
    reaches: (row, column) =>
      `From the loss of sequence ${row} into ${extra[column - count]?.words ?? `sequence ${column}`}`,
  };
}

function tokenLeaks(panel, sequences) {
  const tokens = panel.lengths.flatMap((length, sequence) =>
    range(length).map((position) => ({ sequence, position })),
  );
  const named = (t) => `sequence ${tokens[t].sequence}, position ${tokens[t].position}`;
  return {
    title: "The same, token by token",
    rows: tokens.length,
    columns: tokens.length,
    rowTitle: "loss at",
    columnTitle: "into token",
    rowName: String,
    columnName: String,
    bands: [
      { title: "seq", id: (t) => tokens[t].sequence, name: (t) => String(tokens[t].sequence) },
    ],
    declared: sequences.declared,
    size: (t, u) => panel.tokenMap[t][u],
    role(t, u) {
      const role = sequences.role(tokens[t].sequence, tokens[u].sequence);
      return role === "own" && u > t && panel.future?.[tokens[t].sequence] > 0 ? null : role;
    },
    reaches: (t, u) => `From the loss at ${named(t)} into ${named(u)}`,
  };
}

function leakFinding(panel, { rows, size, role, extra, declared }) {
  const readers = (leaks) => range(rows).filter(leaks);
  const kinds = [
    [
      "other sequences",
      readers((i) => panel.matrix[i].some((value, j) => value > 0 && !role(i, j))),
    ],
    ...extra.map(({ name }, k) => [
      name === "pad" ? "padding" : "future tokens",
      readers((i) => size(i, rows + k) > 0),
    ]),
  ].filter(([, sequences]) => sequences.length > 0);
  const leaking = new Set(kinds.flatMap(([, sequences]) => sequences)).size;
  return {
    headline:
      leaking > 0
        ? `${whole(leaking)} of ${counted(rows, "sequence")} ${leaking === 1 ? "reads tokens that it" : "read tokens that they"} must not see`
        : panel.verdict === "pass" &&
          `Nothing leaks: exactly 0${declared ? ", but for what was declared" : ""}`,
    keys: kinds.map(([into, sequences]) =>
      key("leak4", `${sequencesNamed(sequences)} ${sequences.length === 1 ? "reads" : "read"} ${into}`),
    ),
  };
}

function leakPanel(panel) {
  const sequences = panel.matrix?.length > 0 && sequenceLeaks(panel);
  const unrestarted = panel.unrestartedPositions ?? [];
  return {
    ...(sequences && leakFinding(panel, sequences)),
    figures: sequences
      ? [leakMap(sequences), panel.tokenMap?.length > 0 && leakMap(tokenLeaks(panel, sequences))]
      : [],
    notes: [
      unrestarted.length > 0 &&
        `The position ids do not restart at ${sequencesNamed(unrestarted)}.`,
    ],
    facts: [
      ["largest leak", figure(panel.maxLeak)],
      ["reach", panel.reach > 0 && counted(panel.reach, "token")],
      ["backward passes", panel.passes > 0 && whole(panel.passes)],
    ],
  };
}
