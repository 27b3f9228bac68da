import { stackedBars } from "./charts.js";
import { ask, card, count, dollars, figure, h, meter, sum, table, visible } from "./ui.js";

const [DAY, DAYS, MOST_MODELS, MOST_TEAMS] = [86_400_000, 30, 5, 200];

export function spend(status, team) {
  const body = h("div.view");
  const choose = (event) => (location.hash = `spend/${encodeURIComponent(event.target.value)}`);
  const teams = ["", ...status.teams].map((name) => h("option", { value: name, selected: name === team }, name || "All teams"));

  async function refresh(latest) {
    const today = Date.parse(latest.today);
    const days = Array.from({ length: DAYS }, (_, at) => new Date(today - (DAYS - 1 - at) * DAY).toISOString().slice(0, 10));
    const query = new URLSearchParams({ from: days[0], by: "day,model", ...(team && { team }) });
    const [usage, { budgets }, { rows }, keys] = await Promise.all([
      ask("admin/usage"),
      ask("admin/budgets"),
      ask(`admin/usage/report?${query}`),
      team && ask(`admin/usage/report?${new URLSearchParams({ by: "key", team })}`),
    ]);
    const month = team ? usage.teams[team] : usage.org;
    if (!month) throw new Error("There is no such team.");
    const byOwner = Map.groupBy(budgets, (each) => `${each.team}/${each.key}`);
    const budgetsOf = (name, key = "") => (byOwner.get(`${name}/${key}`) ?? []).map(standing);
    const models = byModel(rows);
    const spenders = team
      ? keys.rows.map((row) => [row.key || "(no key)", row, budgetsOf(team, row.key)])
      : Object.entries(usage.teams).map(([name, row]) => [h("a", { href: `#spend/${encodeURIComponent(name)}` }, name), row, budgetsOf(name)]);
    const lines = spenders.sort((one, other) => other[1].usd - one[1].usd).slice(0, MOST_TEAMS).map(([name, row, own]) =>
      [name, own.length ? own : h("span.quiet", {}, "None"), count(row.requests), count(tokensIn(row)), dollars(row.usd)]);
    body.replaceChildren(
      h("div.grid.figures", {},
        h("div.card", {}, h("p.quiet", {}, "Spend this month"), h("p.figure", {}, dollars(month.usd)), budgetsOf(team)),
        figure("Spend today", dollars(sum(rows.filter((row) => row.day === latest.today), (row) => row.usd)), "Since midnight, UTC"),
        figure("Calls this month", count(month.requests), `${dollars(month.held_usd)} held for calls in flight`),
        figure("Tokens this month", count(tokensIn(month)), `${count(month.cache_read_tokens)} read from a cache`)),
      h("div.grid.wide-first", {},
        card("Spend by day", stackedBars("Spend by day and model", days.map(shortDate), seriesOf(models, days), dollars)),
        card(`By model, ${DAYS} days`, h("div.stack", {}, models.length ? models.map((each) => share(each, models)) : h("p.empty", {}, "No calls yet.")))),
      card(`${team ? "Keys" : "Teams"} this month${spenders.length > MOST_TEAMS ? `: the top ${MOST_TEAMS}` : ""}`,
        table([team ? "Key" : "Team", "Budget", ">Calls", ">Tokens", ">Spend"], lines, "No calls yet.")));
  }

  return { title: team ? `Spend: ${team}` : "Spend", tools: h("select", { "aria-label": "Team", onchange: choose }, teams), body, refresh, seconds: 10 };
}

const tokensIn = (row) => row.input_tokens + row.output_tokens + row.cache_read_tokens + row.cache_write_tokens;
const shortDate = (day) => new Date(day).toLocaleDateString("en", { month: "short", day: "numeric", timeZone: "UTC" });

function standing(budget) {
  const part = budget.amount ? budget.spent / budget.amount : 1;
  const show = budget.unit === "usd" ? dollars : count;
  const what = `${budget.unit === "usd" ? "" : ` ${budget.unit.replace("_", " ")}`} a ${budget.period}${budget.models ? ` for ${budget.models.join(", ")}` : ""}`;
  return h("div", {}, meter(part, part >= 0.95 ? "bad" : part >= 0.8 ? "warn" : "good"),
    h("div.caption", {}, h("span", {}, `${show(budget.spent)} of ${show(budget.amount).replace(/\.00$/, "")}${what}`), h("span", {}, `${Math.floor(part * 100 + 1e-6)}%`)));
}

function byModel(rows) {
  const totalled = (name, own) => ({ name, rows: own, usd: sum(own, (row) => row.usd) });
  const all = [...Map.groupBy(rows.filter((row) => row.model), (row) => row.model)].map(([name, own]) => totalled(visible(name), own));
  const rest = all.sort((one, other) => other.usd - one.usd).splice(MOST_MODELS);
  if (rest.length) all.push(totalled("All others", rest.flatMap((each) => each.rows)));
  return all.map((each, at) => ({ ...each, tone: `series-${at}` }));
}

const seriesOf = (models, days) =>
  models.map((each) => ({ ...each, values: days.map((day) => sum(each.rows.filter((row) => row.day === day), (row) => row.usd)) }));

const share = (model, models) =>
  h("div", {}, h("div.row.apart", {}, h("p", {}, model.name), h("span.number", {}, dollars(model.usd))),
    meter(model.usd / (sum(models, (each) => each.usd) || 1), model.tone));
