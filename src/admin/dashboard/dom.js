// Building elements and spelling numbers. Strings only ever become text nodes, never markup.

import { patch } from "./patch.js";

export const byId = (id) => document.getElementById(id);

/** Elements are reused, so a handler goes in `onclick`, which is carried over. */
export const show = (id, ...children) => patch(byId(id), [...make("div", ...children).childNodes]);

/** `kind` is a tag with its classes, such as "span.badge.warn". */
export function make(kind, ...children) {
  const [tag, ...classes] = kind.split(".");
  const element = document.createElement(tag);
  element.classList.add(...classes.filter(Boolean));
  element.append(...present(children));
  return element;
}

const present = (children) => children.flat(3).filter((child) => child != null && child !== false);

export const titled = (title, element) => Object.assign(element, { title: title ?? "" });

export const button = (text, onclick) => Object.assign(make("button", text), { type: "button", onclick });

/** Tells a redraw which element this one is, among its siblings. */
export function keyed(key, element) {
  element.dataset.key = key;
  return element;
}

/** Fills a `select`. A choice is a value, or a value with its label. The chosen one stays, even if it is no longer offered. */
export function offer(id, any, choices, chosen = byId(id).value) {
  const labels = new Map([["", any], ...choices.map((choice) => (Array.isArray(choice) ? choice : [choice, choice]))]);
  if (!labels.has(chosen)) labels.set(chosen, chosen);
  show(id, [...labels].map(([value, label]) => keyed(value, Object.assign(make("option", label), { value }))));
  if (byId(id).value !== chosen) byId(id).value = chosen;
}

/** A heading that begins with "<" has its column set to the left. A row is known by its first cell. */
export function table(headings, rows, empty) {
  if (!rows.length) return make("p.faint", empty);
  const isLeft = (column) => headings[column].startsWith?.("<");
  const cell = (tag, column, content) => make(isLeft(column) ? `${tag}.left` : tag, content);
  const line = (cells) => keyed(cells[0].textContent, make("tr", cells));
  return make(
    "table",
    make("thead", make("tr", headings.map((heading, column) => cell("th", column, isLeft(column) ? heading.slice(1) : heading)))),
    make("tbody", rows.map((row) => line(row.map((content, column) => cell("td", column, content ?? NONE))))),
  );
}

export function meter(share, tone = "plain") {
  if (share == null) return NONE;
  const fill = make("i");
  fill.style.width = `${100 * Math.min(1, Math.max(0, share))}%`;
  return [percent(share, 0), make(`span.meter.${tone}`, fill)];
}

export const badge = (text, tone, title) => titled(title, make(`span.badge.${tone}`, text));

export const NONE = "–";

export function time(ms) {
  if (ms == null) return NONE;
  if (ms >= 999.5) return `${(ms / 1000).toFixed(ms >= 9995 ? 1 : 2)} s`;
  return `${ms.toFixed(ms >= 9.95 || ms === 0 ? 0 : ms >= 0.995 ? 1 : 2)} ms`;
}

/** Rounds down, so that one late request in a million does not read as 100%. */
export function percent(share, digits = 1) {
  if (share == null) return NONE;
  const scale = 10 ** digits;
  return `${Math.floor(share * 100 * scale + 1e-6) / scale}%`;
}

const compact = new Intl.NumberFormat("en", { notation: "compact", maximumSignificantDigits: 3 });

export const count = (number) => (number == null ? NONE : compact.format(number));

const cents = new Intl.NumberFormat("en", { minimumFractionDigits: 2, maximumFractionDigits: 2 });
const small = new Intl.NumberFormat("en", { maximumSignificantDigits: 2 });

/** Sums below a tenth keep two digits, so that only nothing reads as nothing. */
export const money = (amount) => (amount == null ? NONE : (Math.abs(amount) < 0.1 ? small : cents).format(amount + 0));

export const sum = (items, value) => items.reduce((total, item) => total + value(item), 0);
