// Making elements, and writing figures. Strings only ever become text nodes.

/**
 * @param {string} tag with any classes, as in "td.number"
 * @param {(Node | string)[]} children
 */
export function make(tag, ...children) {
  const [name = "", ...classes] = tag.split(".");
  const element = document.createElement(name);
  element.classList.add(...classes);
  element.append(...children);
  return element;
}

/** @param {string} id */
export const byId = (id) => /** @type {HTMLElement} */ (document.getElementById(id));

/** @param {string} id */
export const field = (id) => /** @type {HTMLInputElement} */ (byId(id));

/**
 * Replaces what an element holds, unless it is the same, so that focus and selections last.
 * @param {string} id
 * @param {(Node | string)[]} children
 */
export function fill(id, children) {
  const element = byId(id);
  const next = make("div", ...children).childNodes;
  const same = (/** @type {Node} */ node, /** @type {number} */ at) => node.isEqualNode(element.childNodes.item(at));
  if (next.length !== element.childNodes.length || ![...next].every(same)) {
    element.replaceChildren(...next);
  }
}

/** @param {[string, string][]} pairs */
export const terms = (pairs) => pairs.flatMap(([term, text]) => [make("dt", term), make("dd", text)]);

/** @type {Map<string, number>} */
const places = new Map();

/**
 * A backend's colour, which it keeps while the page is open.
 * @param {string} name
 */
export function colour(name) {
  const place = places.get(name) ?? places.size;
  places.set(name, place);
  // Steps of the golden ratio keep any few hues far apart. Red and amber are left to mean trouble.
  const hue = 130 + 200 * ((0.6 + place * 0.618) % 1);
  return `oklch(${[0.62, 0.72, 0.8, 0.54][place % 4]} 0.14 ${hue})`;
}

/** @param {Intl.NumberFormatOptions} options */
const format = (options) => new Intl.NumberFormat("en", options).format;

export const whole = format({});
export const brief = format({ notation: "compact", maximumSignificantDigits: 3 });
export const percent = format({ style: "percent", minimumFractionDigits: 2 });

/** @param {number} count */
export function bytes(count) {
  const power = Math.min(5, Math.floor(Math.log10(Math.max(count, 1)) / 3));
  return `${brief(count / 1000 ** power)} ${["B", "kB", "MB", "GB", "TB", "PB"][power]}`;
}

/** @param {number} seconds */
export function span(seconds) {
  if (seconds < 120) return `${Math.max(0, Math.floor(seconds))} s`;
  if (seconds < 7200) return `${Math.floor(seconds / 60)} min`;
  return seconds < 172800 ? `${Math.floor(seconds / 3600)} h` : `${Math.floor(seconds / 86400)} days`;
}
