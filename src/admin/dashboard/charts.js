// The traffic charts, and the table's strip.

import { brief, bytes, colour, fill, make, percent, span, whole } from "./page.js";

/** @typedef {{ time: number, traffic: Traffic }} Sample */
/** @typedef {(now: Sample, before: Sample) => number} Reading */

/** How many seconds the charts look back. */
const WINDOW = 120;

/** @type {Sample[]} */
let samples = [];

/** @type {(counter: Counter) => Reading} */
const rate = (counter) => (now, before) =>
  Math.max(0, now.traffic[counter] - before.traffic[counter]) / (now.time - before.time);

export function forgetTraffic() {
  samples = [];
}

/** @param {Service} service */
export function showTraffic({ traffic, forward, protocol }) {
  const time = performance.now() / 1000;
  samples = [...samples.filter((sample) => sample.time > time - WINDOW), { time, traffic }];
  const flows = protocol === "tcp" ? "connections" : "flows";
  fill("charts", [
    chart(`New ${flows} a second`, brief, { "": rate("flows") }),
    traffic.live_flows === null
      ? make("section", make("h3", `Live ${flows}`), make("p.note", "Not counted in this mode."))
      : chart(`Live ${flows}`, brief, { "": (now) => now.traffic.live_flows ?? 0 }),
    chart("Bytes a second", bytes, { in: rate("bytes_in"), out: rate("bytes_out") }),
    // The TCP proxy relays streams, and sees no packets.
    ...(forward === "proxy" && protocol === "tcp"
      ? []
      : [chart("Packets a second", brief, { in: rate("packets_in"), out: rate("packets_out") })]),
  ]);
}

/**
 * @param {string} title
 * @param {(value: number) => string} write
 * @param {Record<string, Reading>} readings by label
 */
function chart(title, write, readings) {
  const later = samples.slice(1);
  const lines = Object.entries(readings).map(([label, read], index) => ({
    label,
    tone: index ? "second" : "first",
    values: later.map((sample, at) => read(sample, samples[at] ?? sample)),
  }));
  const peak = Math.max(0, ...lines.flatMap((line) => line.values));
  const start = later[0]?.time ?? 0;
  const seconds = (later.at(-1)?.time ?? 0) - start;
  const plot = shape("svg", { viewBox: "0 0 1 1", preserveAspectRatio: "none", "aria-hidden": "true" });
  const legend = make("p");
  for (const { label, tone, values } of lines) {
    const x = later.map((sample) => (sample.time - start) / (seconds || 1));
    const points = values.map((value, at) => `${x[at]},${1 - value / (peak * 1.1 || 1)}`).join(" ");
    plot.append(shape("polygon", { class: tone, points: `0,1 ${points} 1,1` }));
    plot.append(shape("polyline", { class: tone, points }));
    const latest = values.at(-1);
    legend.append(make(`b.${tone}`, `${latest === undefined ? "…" : write(latest)} ${label}`));
  }
  const scale = make("p.note", `Peak ${write(peak)} in the last ${span(seconds)}`);
  return make("section", make("h3", title), legend, plot, scale);
}

/** @type {(tag: string, attributes: Record<string, string>) => SVGElement} */
function shape(tag, attributes) {
  const element = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  return element;
}

/** @type {(service: Service, strip: Strip | null) => void} */
export function showStrip({ table_size, fingerprint }, strip) {
  if (!strip) {
    fill("shift", [fingerprint ? "This algorithm has no slots." : "No backend takes new flows."]);
    fill("strip", []);
    return;
  }
  const { slots, owners, shift } = strip;
  /** @type {(label: string, cells: HTMLElement[]) => HTMLElement[]} */
  const row = (label, cells) => (cells.length ? [make("span.note", label), make("div.cells", ...cells)] : []);
  /** @type {(name: string, at: number, tag?: string) => HTMLElement} */
  const slot = (name, at, tag = "i") => {
    const cell = Object.assign(make(tag), { title: `Slot ${slots[at]}: ${name}` });
    cell.style.background = colour(name);
    return cell;
  };
  const moved = shift?.moved ?? [];
  const tallest = Math.max(...moved);
  const bars = moved.map((count, at) => {
    const last = (slots[at + 1] ?? table_size) - 1;
    const bar = Object.assign(make("i"), { title: `Slots ${slots[at]} to ${last}: ${count} moved` });
    bar.style.height = percent(count / tallest);
    return bar;
  });
  const before = (shift?.before ?? []).map((name, at) => slot(name, at, name === owners[at] ? "i.kept" : "i"));
  const now = owners.map((name, at) => slot(name, at));
  fill("strip", [...row("Before", before), ...row("Now", now), ...row("Moved", bars)]);

  const total = moved.reduce((sum, count) => sum + count, 0);
  const change = shift
    ? `The last change, ${span(shift.seconds_ago)} ago, moved ${whole(total)} (${percent(total / table_size)}).`
    : "No change to show yet.";
  fill("shift", [`${whole(table_size)} slots, ${slots.length} shown. ${change}`]);
}
