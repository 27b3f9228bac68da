import { stackedBars } from "./charts.js";
import { ask, card, count, figure, h, sum, table } from "./ui.js";

const [SECONDS, STEPS] = [2, 60];
const WANTED = /^gateway_(requests_total|in_flight|refusals_total|upstream_attempts_total)\{(.*)\} (\S+)$/gm;
const KINDS = [["Served", "series-0"], ["Refused", "series-2"], ["Failed", "bad"]];
const NO_FAULT = ["ok", "cancelled", "rejected"];

export function traffic() {
  const [body, readings] = [h("div.view"), []];

  async function refresh(status) {
    const now = read(await ask("metrics"));
    if (readings.push(now) > STEPS + 1) readings.shift();
    const [first] = readings;
    const rates = readings.slice(1).map((each, at) =>
      each.calls.map((calls, kind) => Math.max(calls - readings[at].calls[kind], 0) / ((each.time - readings[at].time) / 1000)));
    const steps = [...Array(STEPS - rates.length).fill([0, 0, 0]), ...rates];
    const series = KINDS.map(([name, tone], kind) => ({ name, tone, values: steps.map((step) => step[kind]) }));
    const labels = steps.map((_, at) => `${(STEPS - at) * SECONDS} s ago`);
    const recent = rates.slice(-5);
    const rate = (of) => (recent.length ? count(sum(recent, of) / recent.length) : "…");
    const refusals = now.refusals_total.sort((one, other) => other.value - one.value).slice(0, 50).map((each) => [
      each.team || h("span.quiet", {}, "(no key)"),
      each.reason.replaceAll("_", " "),
      count(each.value - total(first.refusals_total, (old) => old.team === each.team && old.reason === each.reason)),
      count(each.value),
    ]);
    body.replaceChildren(
      h("div.grid.figures", {},
        figure("Calls a second", rate((step) => sum(step, Number))),
        figure("In flight", count(total(now.in_flight))),
        figure("Refused a second", rate((step) => step[1])),
        figure("Failed a second", rate((step) => step[2]))),
      card("Calls a second, on this replica", stackedBars("Calls a second", labels, series, count, 1080)),
      h("div.grid", {},
        card("Providers", table(["Provider", "Health", ">Attempts", ">Failed"], status.providers.map((each) => health(each, first, now)))),
        card("Refusals", table(["Team", "Reason", ">Lately", ">Since start"], refusals, "Nothing has been refused."))));
  }

  return { title: "Traffic", body, refresh, seconds: SECONDS };
}

const total = (samples, test = () => true) => sum(samples.filter(test), (each) => each.value);

function read(text) {
  const reading = { time: Date.now(), requests_total: [], in_flight: [], refusals_total: [], upstream_attempts_total: [] };
  for (const [, name, labels, value] of text.matchAll(WANTED)) {
    const pairs = [...labels.matchAll(/(\w+)="((?:[^"\\]|\\.)*)"/g)].map((found) => found.slice(1));
    reading[name].push({ ...Object.fromEntries(pairs), value: Number(value) });
  }
  const kindOf = ({ outcome }) => (outcome === "refused" ? 1 : NO_FAULT.includes(outcome) ? 0 : 2);
  return { ...reading, calls: KINDS.map((_, kind) => total(reading.requests_total, (each) => kindOf(each) === kind)) };
}

function health(provider, first, now) {
  const attempts = (reading, test = () => true) =>
    total(reading.upstream_attempts_total, (each) => each.provider === provider.name && test(each));
  const failed = (reading) => attempts(reading, (each) => !NO_FAULT.includes(each.outcome));
  const since = attempts(now) > attempts(first) ? first : { upstream_attempts_total: [] };
  const part = (failed(now) - failed(since)) / (attempts(now) - attempts(since));
  const [tone, word] =
    provider.resting.length ? ["bad", "Resting"]
    : !attempts(now) ? ["series-5", "Unused"]
    : part > 0.5 ? ["bad", "Failing"]
    : part > 0.05 ? ["warn", "Degraded"]
    : ["good", "Healthy"];
  return [provider.name, h(`span.badge.${tone}`, { title: provider.resting.join(", ") }, word), count(attempts(now)), count(failed(now))];
}
