// The Keys view: lists the issued keys, and lets an admin issue and revoke them.
//
// A new key's secret is shown once, and is kept nowhere but on the page.

import { actionHandler, callAdmin, card, errorNotice, field, formatTime, h, table } from "./ui.js";

const MAX_ROWS = 500;
const HEADINGS = ["Name", "Team", "Status", "Expires", "Issued", ">"];
const EXPIRY_CHOICES = [
  ["", "Never"],
  ["1d", "In a day"],
  ["30d", "In 30 days"],
  ["90d", "In 90 days"],
  ["365d", "In a year"],
];

export function keys(status) {
  const notice = errorNotice();
  const secretSlot = h("div.slot");
  const list = h("div");
  const search = h("input", { type: "search", placeholder: "Search", "aria-label": "Search", oninput: drawList });
  const form = issueForm(status.teams, actionHandler(notice, issue));
  const mayChange = status.key.role === "admin";
  let allKeys = null;

  async function refresh() {
    const { keys: latest } = await callAdmin("admin/keys");
    if (JSON.stringify(latest) === JSON.stringify(allKeys)) return;
    allKeys = latest;
    drawList();
  }

  function drawList() {
    const wanted = search.value.toLowerCase();
    const matches = (key) => `${key.team}/${key.name} ${key.id}`.toLowerCase().includes(wanted);
    const found = (allKeys ?? []).filter(matches);
    const rows = found.slice(0, MAX_ROWS).map(keyRow);
    list.replaceChildren(table(HEADINGS, rows, "No issued keys. Those in the config are not listed here."));
    if (found.length > MAX_ROWS) list.append(h("p.empty", {}, `Search to see the other ${found.length - MAX_ROWS}.`));
  }

  function keyRow(key) {
    const tone = key.status === "active" ? "good" : "warn";
    return [
      key.name,
      key.team,
      h(`span.badge.${tone}`, {}, key.status.replace("_", " ")),
      key.expires ? formatTime(key.expires) : "Never",
      `${formatTime(key.created)} by ${key.by}`,
      mayChange && h("button.small.danger", { onclick: actionHandler(notice, () => revoke(key)) }, "Revoke"),
    ];
  }

  async function revoke(key) {
    if (!confirm(`Revoke ${key.team}/${key.name}? Whatever uses it stops working.`)) return;
    await callAdmin(`admin/keys/${encodeURIComponent(key.id)}`, "DELETE");
    await refresh();
  }

  async function issue() {
    const { team, name, usd, expires } = Object.fromEntries(new FormData(form));
    const budget = usd ? { usd: `${usd}/month` } : null;
    const key = await callAdmin("admin/keys", "POST", JSON.stringify({ team, name, expires: expires || null, budget }));
    const advice = `Copy the secret of ${team}/${name} now. It is not shown again.\n`;
    secretSlot.replaceChildren(h("p.notice.good", { role: "status" }, advice, h("code", {}, key.secret)));
    form.reset();
    await refresh();
  }

  const body = h("div.view", {}, mayChange && card("Issue a key", form), notice, secretSlot, card("Issued keys", list));
  return { title: "Keys", tools: search, body, refresh, refreshSeconds: 5 };
}

function issueForm(teams, onsubmit) {
  const teamOptions = teams.map((name) => h("option", { value: name }, name));
  const expiryOptions = EXPIRY_CHOICES.map(([value, text]) => h("option", { value }, text));
  const usd = h("input", { name: "usd", type: "number", min: 0, step: "any", placeholder: "The team's budget" });
  return h("form.row", { onsubmit },
    field("Team", h("select", { name: "team" }, teamOptions)),
    field("Name", h("input", { name: "name", required: true, maxlength: 64, autocomplete: "off" })),
    field("Dollars a month", usd),
    field("Expires", h("select", { name: "expires" }, expiryOptions)),
    h("button.primary", {}, "Issue key"));
}
