// Building elements and spelling numbers. Strings only ever become text nodes, never markup.

export const byId = (id) => document.getElementById(id);

export const show = (id, ...children) => byId(id).replaceChildren(...present(children));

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

/** A heading that begins with "<" has its column set to the left. */
export function table(headings, rows, empty) {
  if (!rows.length) return make("p.faint", empty);
  const cell = (tag, column, content) => make(headings[column].startsWith("<") ? `${tag}.left` : tag, content);
  return make(
    "table",
    make("thead", make("tr", headings.map((heading, column) => cell("th", column, heading.replace("<", ""))))),
    make("tbody", rows.map((row) => make("tr", row.map((content, column) => cell("td", column, content ?? NONE))))),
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

export const sum = (items, value) => items.reduce((total, item) => total + value(item), 0);
