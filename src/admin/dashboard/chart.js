// Lines over time.

import { byId, make, show } from "./dom.js";

const [HEIGHT, LEFT, RIGHT, TOP, BOTTOM] = [132, 54, 6, 8, 20];

/** The axis spans a minute at first, and grows with the gateway's age. */
const LEAST_STEPS = 13;

function shape(tag, attributes, text = "") {
  const element = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  element.textContent = text;
  return element;
}

/** A round number at or above `value`, whose half is round too. */
function ceiling(value) {
  const unit = 10 ** Math.floor(Math.log10(value || 1));
  return unit * [1, 2, 3, 4, 6, 8, 10].find((factor) => factor * unit >= value);
}

/** `lines` maps each name to its values, oldest first. A null leaves a gap. */
export function chart(id, lines, stepSeconds, spell) {
  const width = Math.max(240, byId(id).clientWidth);
  const series = Object.values(lines);
  const steps = Math.max(LEAST_STEPS, series[0].length);
  const top = ceiling(Math.max(0, ...series.flat()));
  const x = (ago) => width - RIGHT - (ago / (steps - 1)) * (width - LEFT - RIGHT);
  const y = (value) => HEIGHT - BOTTOM - (value / top) * (HEIGHT - TOP - BOTTOM);

  const svg = shape("svg", { viewBox: `0 0 ${width} ${HEIGHT}`, role: "img", "aria-label": Object.keys(lines).join(", ") });
  for (const value of [0, top / 2, top]) {
    svg.append(
      shape("line", { x1: LEFT, x2: width - RIGHT, y1: y(value), y2: y(value) }),
      shape("text", { x: LEFT - 6, y: y(value) + 4, "text-anchor": "end" }, spell(value)),
    );
  }
  svg.append(
    shape("text", { x: LEFT, y: HEIGHT - 4 }, `${(steps - 1) * stepSeconds} s ago`),
    shape("text", { x: width - RIGHT, y: HEIGHT - 4, "text-anchor": "end" }, "now"),
  );
  for (const [name, values] of Object.entries(lines).reverse()) {
    const point = (value, at) => `${x(values.length - 1 - at).toFixed(1)} ${y(value).toFixed(1)}`;
    // "h0" makes a point with no neighbour show as a dot.
    const move = (value, at) => (values[at - 1] == null ? `M${point(value, at)}h0` : `L${point(value, at)}`);
    svg.append(shape("path", { class: name, d: values.map((value, at) => (value == null ? "" : move(value, at))).join("") }));
  }
  const keys = Object.entries(lines).map(([name, values]) => make(`span.key.${name}`, `${name} ${spell(values.at(-1))}`));
  show(id, svg, make("div.legend", keys));
}

/** The running total of `amounts` over a period of `steps`, under a dashed line at `limit` if there is one. */
export function spendLine(amounts, steps, limit, label) {
  const [width, height] = [140, 22];
  let total = 0;
  const totals = [0, ...amounts.map((amount) => (total += amount))];
  const y = (value) => (height - 2 - (value / (Math.max(total, limit ?? 0) || 1)) * (height - 4)).toFixed(1);
  const points = totals.map((value, step) => `${(1 + (step / steps) * (width - 2)).toFixed(1)} ${y(value)}`);
  const svg = shape("svg", { class: "spend", viewBox: `0 0 ${width} ${height}`, role: "img" });
  svg.append(shape("title", {}, label), shape("line", { x1: 0, x2: width, y1: y(0), y2: y(0) }));
  if (limit != null) svg.append(shape("line", { class: "limit", x1: 0, x2: width, y1: y(limit), y2: y(limit) }));
  svg.append(shape("path", { class: total >= limit ? "failed" : "all", d: `M${points.join("L")}` }));
  return svg;
}
