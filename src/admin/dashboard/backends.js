// The backends: a count of each state, a cell for each in a large pool, and the list.

import { byId, bytes, colour, field, fill, make, percent, whole } from "./page.js";

/** @typedef {Backend & { real: number }} Row */

/** The list's length. The order and the filter bring any backend into it. */
const ROWS = 100;
/** A pool larger than this does not fit in view as a list. */
const SMALL_POOL = 10;
/** How many polls the real shares look back. */
const WINDOW = 60;
/** @type {State[]} */
const WORST_FIRST = ["down", "ejected", "draining", "removed", "checking", "up", "standby"];

const { compare } = new Intl.Collator("en", { numeric: true });

/** @type {Record<string, (a: Row, b: Row) => number>} */
const ORDERS = {
  trouble: (a, b) => WORST_FIRST.indexOf(a.state) - WORST_FIRST.indexOf(b.state),
  name: () => 0,
  traffic: (a, b) => b.real - a.real,
  flows: (a, b) => (b.traffic.live_flows ?? 0) - (a.traffic.live_flows ?? 0),
};

/** @type {Map<string, Traffic>[]} Counters by address, at the polls since the table changed. */
let polls = [];
let table = "";
let flowsSeen = 0;
/** @type {Row[]} */
let rows = [];

/** @param {Service} service */
export function showBackends(service) {
  rows = withRealShares(service).sort((a, b) => compare(a.name, b.name));
  const counts = WORST_FIRST.flatMap((state) => {
    const count = rows.filter((row) => row.state === state).length;
    return count ? [make(`span.${state}`, `${whole(count)} ${state}`), " · "] : [];
  });
  fill("states", counts.slice(0, -1));
  const cell = (/** @type {Row} */ { name, state }) =>
    Object.assign(make(`i.${state}`), { title: `${name}: ${state}` });
  fill("pool", rows.length > SMALL_POOL ? rows.map(cell) : []);
  showList();
}

/**
 * Adds each backend's share of recent new flows, which is what the table deals out. Where no flow
 * has begun, bytes stand in.
 * @param {Service} service
 */
function withRealShares({ name, fingerprint, backends, traffic }) {
  // Counters go back only when the balancer has restarted.
  if (table !== name + fingerprint || traffic.flows < flowsSeen) polls = [];
  flowsSeen = traffic.flows;
  table = name + fingerprint;
  polls = [...polls.slice(-WINDOW), new Map(backends.map((b) => [b.address, b.traffic]))];
  /** @param {Counter} counter */
  const gains = (counter) =>
    backends.map(({ address, traffic }) => Math.max(0, traffic[counter] - (polls[0]?.get(address)?.[counter] ?? 0)));
  const byBytes = !gains("flows").some(Boolean) && gains("bytes_in").some(Boolean);
  const amounts = gains(byBytes ? "bytes_in" : "flows");
  const total = amounts.reduce((sum, amount) => sum + amount, 0);
  byId("measure").title = `Share of recent ${byBytes ? "bytes from clients" : "new flows"}`;
  return backends.map((backend, at) => ({ ...backend, real: (amounts[at] ?? 0) / total }));
}

export function showList() {
  const wanted = field("backend-filter").value.trim().toLowerCase();
  const found = rows.filter((row) => `${row.name} ${row.address} ${row.state}`.toLowerCase().includes(wanted));
  const shown = found.sort(ORDERS[field("order").value]).slice(0, ROWS);
  const scale = 1.1 * Math.max(...shown.flatMap((row) => [row.share, row.real || 0])) || 1;
  fill(
    "backends",
    shown.map((row) => line(row, scale)),
  );
  fill("more", shown.length < rows.length ? [`Showing ${shown.length} of ${whole(rows.length)}.`] : []);
}

/** @type {(row: Row, scale: number) => HTMLElement} */
function line({ name, address, state, failure, unchecked, weight, share, real, traffic }, scale) {
  const [swatch, bar, tick] = [make("i.swatch"), make("i"), make("b")];
  swatch.style.color = bar.style.background = colour(name);
  bar.style.width = percent((real || 0) / scale);
  tick.style.left = percent(share / scale);
  const word = unchecked ? `${state}, unchecked` : state;
  const standing = failure && state === "down" ? `${word}: ${failure}` : word;
  const numbers = (/** @type {string[]} */ ...texts) => texts.map((text) => make("td.number", text));
  return make(
    "tr",
    Object.assign(make("td", swatch, name), { title: name }),
    make("td", address === name ? "" : address),
    make(`td.state.${state}`, standing),
    ...numbers(whole(weight), percent(share), Number.isNaN(real) ? "–" : percent(real)),
    make("td", make("div.bar", bar, tick)),
    ...numbers(traffic.live_flows === null ? "–" : whole(traffic.live_flows), whole(traffic.flows)),
    ...numbers(bytes(traffic.bytes_in), bytes(traffic.bytes_out)),
  );
}
