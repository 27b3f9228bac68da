import { acting, ask, card, field, h, moment, table } from "./ui.js";

const MOST_SHOWN = 500;
const LIVES = [["", "Never"], ["1d", "In a day"], ["30d", "In 30 days"], ["90d", "In 90 days"], ["365d", "In a year"]];

export function keys(status) {
  const [notice, secret, list] = [h("p.notice.bad", { role: "alert" }), h("div.slot"), h("div")];
  const search = h("input", { type: "search", placeholder: "Search", "aria-label": "Search", oninput: () => show() });
  const mayChange = status.key.role === "admin";
  let all = null;

  async function refresh() {
    const listed = (await ask("admin/keys")).keys;
    if (JSON.stringify(listed) === JSON.stringify(all)) return;
    all = listed;
    show();
  }

  function show() {
    const found = (all ?? []).filter((key) => `${key.team}/${key.name} ${key.id}`.toLowerCase().includes(search.value.toLowerCase()));
    const rows = found.slice(0, MOST_SHOWN).map((key) => [
      key.name,
      key.team,
      h(`span.badge.${key.status === "active" ? "good" : "warn"}`, {}, key.status.replace("_", " ")),
      key.expires ? moment(key.expires) : "Never",
      `${moment(key.created)} by ${key.by}`,
      mayChange && h("button.small.danger", { onclick: acting(notice, () => revoke(key)) }, "Revoke"),
    ]);
    list.replaceChildren(table(["Name", "Team", "Status", "Expires", "Issued", ">"], rows, "No issued keys. Those in the config are not listed here."));
    if (found.length > MOST_SHOWN) list.append(h("p.empty", {}, `Search to see the other ${found.length - MOST_SHOWN}.`));
  }

  async function revoke(key) {
    if (!confirm(`Revoke ${key.team}/${key.name}? Whatever uses it stops working.`)) return;
    await ask(`admin/keys/${encodeURIComponent(key.id)}`, "DELETE");
    await refresh();
  }

  async function issue() {
    const { team, name, usd, expires } = Object.fromEntries(new FormData(form));
    const body = { team, name, expires: expires || null, budget: usd ? { usd: `${usd}/month` } : null };
    const key = await ask("admin/keys", "POST", JSON.stringify(body));
    secret.replaceChildren(h("p.notice.good", { role: "status" }, `Copy the secret of ${team}/${name} now. It is not shown again.\n`, h("code", {}, key.secret)));
    form.reset();
    await refresh();
  }

  const form = h("form.row", { onsubmit: acting(notice, issue) },
    field("Team", h("select", { name: "team" }, status.teams.map((name) => h("option", { value: name }, name)))),
    field("Name", h("input", { name: "name", required: true, maxlength: 64, autocomplete: "off" })),
    field("Dollars a month", h("input", { name: "usd", type: "number", min: 0, step: "any", placeholder: "The team's budget" })),
    field("Expires", h("select", { name: "expires" }, LIVES.map(([value, text]) => h("option", { value }, text)))),
    h("button.primary", {}, "Issue key"));
  return { title: "Keys", tools: search, body: h("div.view", {}, mayChange && card("Issue a key", form), notice, secret, card("Issued keys", list)), refresh, seconds: 5 };
}
