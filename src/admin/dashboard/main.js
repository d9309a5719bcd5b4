// Polls the balancer for the service that the address names, and shows it.

import { showBackends, showList } from "./backends.js";
import { forgetTraffic, showStrip, showTraffic } from "./charts.js";
import { byId, field, fill, make, percent, span, terms, whole } from "./page.js";

const POLL_MS = 1000;
const PATIENCE_MS = 10_000;

/** @type {Overview | undefined} */
let latest;
let timer = 0;
/** Counts polls, so that one which has been overtaken shows nothing. */
let turn = 0;

/** The balancer answered, and said no. */
class Refusal extends Error {}

/** @type {(path: string, query: Record<string, string | null | undefined>) => Promise<unknown>} */
async function ask(path, query) {
  const given = Object.entries(query).flatMap(([key, value]) => (value ? [[key, value]] : []));
  const reply = await fetch(`v1/${path}?${new URLSearchParams(given)}`, { signal: AbortSignal.timeout(PATIENCE_MS) });
  const body = await reply.json();
  if (!reply.ok) throw new Refusal(body.error);
  return body;
}

async function poll() {
  clearTimeout(timer);
  const mine = ++turn;
  const began = performance.now();
  const service = new URLSearchParams(location.hash.slice(1)).get("service");
  const reply = await ask("overview", { service }).catch((error) => error);
  if (mine !== turn) return;
  document.querySelector("main")?.classList.toggle("stale", reply instanceof Error);
  if (reply instanceof Refusal && service) {
    // The service is gone, so show the first.
    location.replace("#");
  } else if (reply instanceof Error) {
    fill("problems", ["The balancer does not answer. Trying again."]);
  } else {
    show(/** @type {Overview} */ (reply));
  }
  // A very large pool is asked for less often, and a hidden page not at all.
  if (!document.hidden) timer = setTimeout(poll, Math.max(POLL_MS, 4 * (performance.now() - began)));
}

/** @param {Overview} overview */
function show(overview) {
  const { status, strip } = overview;
  const [service] = status.services;
  if (service?.name !== latest?.status.services[0]?.name) {
    forgetTraffic();
    fill("explanation", []);
  }
  latest = overview;
  showServices();
  showBalancer(status);
  document.title = service ? `${service.name} · maglev` : "maglev";
  fill("name", [service?.name ?? "No services"]);
  if (!service) return;
  const { protocol, listen, forward, algorithm, fingerprint } = service;
  fill("settings", [`${protocol} ${listen} · ${forward} · ${algorithm} · table ${fingerprint ?? "none"}`]);
  showTraffic(service);
  showBackends(service);
  showStrip(service, strip);
}

function showServices() {
  const wanted = field("service-filter").value.trim().toLowerCase();
  const found = latest?.services.filter(({ name }) => name.toLowerCase().includes(wanted)) ?? [];
  const links = found.map(({ name, serving, failing, backends }) => {
    const tone = serving === 0 ? "down" : failing ? "warning" : "up";
    return Object.assign(make("a", name, make(`span.${tone}`, `${serving}/${backends}`)), {
      href: `#${new URLSearchParams({ service: name })}`,
      title: `${serving} of ${backends} backends take new flows`,
      ariaCurrent: String(name === latest?.status.services[0]?.name),
    });
  });
  fill("services", links);
}

/** @param {Status} status */
function showBalancer({ version, started, ready, reload_error, flow_table, events, drops, services: [service] }) {
  const flowTable = flow_table ? ` · flow table ${percent(flow_table.used / flow_table.capacity)} full` : "";
  fill("process", [`${version} · up ${span(Date.now() / 1000 - started)}${flowTable}`]);

  const problems = [
    !ready && "The balancer is not ready: it is starting or stopping.",
    reload_error && `The last reload was refused: ${reload_error}`,
    service && !service.fingerprint && !service.starting && "No backend takes new flows, so they are refused.",
    ...(service?.warnings ?? []),
  ];
  fill(
    "problems",
    problems.flatMap((text) => (text ? [make("p", text)] : [])),
  );

  const lines = events.map(({ time, warning, text }) =>
    make(warning ? "li.warning" : "li", make("time", new Date(time).toLocaleTimeString("en-GB")), text),
  );
  fill("events", lines.reverse());

  /** @type {(drops: Drops, where: string) => [string, string][]} */
  const reasons = (drops, where) =>
    Object.entries(drops)
      .filter(([, count]) => count > 0)
      .sort(([, a], [, b]) => b - a)
      .map(([reason, count]) => [reason.replaceAll("_", " ") + where, whole(count)]);
  const all = [...reasons(service?.drops ?? {}, ""), ...reasons(drops, " (all services)")];
  fill("drops", terms(all.length ? all : [["None", ""]]));
}

/** @returns {Promise<[string, string][]>} */
async function explain() {
  const [client, to] = ["client", "to"].map((id) => field(id).value.trim());
  const reply = await ask("explain", { service: latest?.status.services[0]?.name, client, to });
  const { backend, hash, hash_on, slot, passed_over, fallbacks, notes } = /** @type {Explanation} */ (reply);
  /** @type {[string, string][]} */
  const facts = [
    ["Goes to", backend ? `${backend.name} at ${backend.address}` : "nowhere: it is refused"],
    ["Because", `its ${hash_on} hashes to ${hash}${slot === null ? "" : `, slot ${slot}`}`],
    ["Passed over", passed_over.map(({ name, state }) => `${name} (${state})`).join(", ")],
    ["Next", fallbacks.map(({ name }) => name).join(", ")],
    ["Note", notes.join("; ")],
  ];
  return facts.filter(([, text]) => text);
}

byId("explain").addEventListener("submit", async (event) => {
  event.preventDefault();
  fill("explanation", await explain().then(terms, (error) => terms([["Error", error.message]])));
});
byId("service-filter").addEventListener("input", showServices);
byId("backend-filter").addEventListener("input", showList);
byId("order").addEventListener("change", showList);
addEventListener("hashchange", poll);
document.addEventListener("visibilitychange", poll);
poll();
