// Elements and words. What a report says enters the page only as text nodes.

/** element("p.note", "text", child): children that are false, null or empty are left out. */
function element(selector, ...children) {
  const [tag, ...classes] = selector.split(".");
  const node = document.createElement(tag);
  if (classes.length > 0) node.className = classes.join(" ");
  for (const child of children.flat()) if (child) node.append(child);
  return node;
}

function withAttributes(node, attributes) {
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  return node;
}

function withStyle(node, properties) {
  for (const [name, value] of Object.entries(properties)) node.style.setProperty(name, value);
  return node;
}

const range = (count) => Array.from({ length: count }, (_, i) => i);
const whole = (count) => count.toLocaleString("en-US");
const counted = (count, noun) => `${whole(count)} ${noun}${count === 1 ? "" : "s"}`;

function rounded(value, digits = 3) {
  if (!Number.isFinite(value)) return "none";
  const short = Number(value.toPrecision(digits));
  const plain = short === 0 || (Math.abs(short) >= 1e-3 && Math.abs(short) < 1e6);
  return plain ? String(short) : short.toExponential();
}

/** "sequence 3", "sequences 1, 4–7 and 9"; a long list ends in "and 12 more". They ascend. */
function sequencesNamed(sequences) {
  const parts = [];
  let named = 0;
  while (named < sequences.length && parts.length < 6) {
    let run = 1;
    while (sequences[named + run] === sequences[named] + run) run++;
    if (run < 3) run = 1;
    parts.push(run === 1 ? sequences[named] : `${sequences[named]}–${sequences[named + run - 1]}`);
    named += run;
  }
  if (named < sequences.length) parts.push(`${whole(sequences.length - named)} more`);
  const list = new Intl.ListFormat("en-GB").format(parts.map(String));
  return `${sequences.length === 1 ? "sequence" : "sequences"} ${list}`;
}

const swatch = (shade) => element(`i.swatch.${shade}`);
const key = (shade, words) => element("span.key", swatch(shade), words);

/** A strip of shades, with words at even distances under it. */
const ramp = (title, shades, ticks) =>
  element(
    "div.ramp",
    element("span.title", title),
    element("div.strip", shades.map(swatch)),
    element(
      "div.stops",
      ticks.map((tick) => element("span", tick)),
    ),
  );

/** Pairs of a name and a value, without those whose value is missing. */
const facts = (pairs) =>
  element(
    "dl.facts",
    pairs
      .filter(([, value]) => value)
      .map(([name, value]) => element("div", element("dt", name), element("dd", value))),
  );

const figure = (value, digits) => Number.isFinite(value) && rounded(value, digits);
