import { approvals } from "./approvals.js";
import { keys } from "./keys.js";
import { spend } from "./spend.js";
import { traffic } from "./traffic.js";
import { acting, ask, field, h, session } from "./ui.js";

const VIEWS = new Map(Object.entries({ spend, traffic, keys, approvals }));
const brand = () => h("div.brand", {}, h("img", { src: "console/icon.svg", alt: "" }), "Scallion");
let visit = 0;

function signIn(why = "") {
  [session.key, visit] = [null, visit + 1];
  const [input, notice] = [h("input", { type: "password", required: true, autocomplete: "current-password" }), h("p.notice.bad", { role: "alert" }, why)];
  const submit = acting(notice, () => ((session.key = input.value.trim()), show()));
  document.body.replaceChildren(h("form.card.stack.sign-in", { onsubmit: submit }, brand(), field("Admin key", input), notice, h("button.primary", {}, "Sign in")));
  input.focus();
}

function switchTheme() {
  const root = document.documentElement;
  const dark = root.dataset.theme ? root.dataset.theme === "dark" : matchMedia("(prefers-color-scheme: dark)").matches;
  localStorage.setItem("theme", (root.dataset.theme = dark ? "light" : "dark"));
}

const troubleWith = (status) =>
  !status.store_up ? "The store is down."
  : status.config.error ? `The config file was refused, and the one before it is serving:\n${status.config.error}`
  : "";

async function show() {
  if (!session.key) return signIn();
  const own = ++visit;
  let status;
  try {
    status = await ask("admin/status");
  } catch (error) {
    if (error.status === 401 || !/^[ -~]+$/.test(session.key)) return signIn("That is not an admin key.");
    document.body.replaceChildren(h("div.card.stack.sign-in", {}, brand(), h("p.notice.bad", { role: "alert" }, "The gateway can't be reached. Trying again.")));
    return setTimeout(() => own === visit && show(), 2000);
  }
  if (own !== visit) return;
  const [asked, argument = ""] = location.hash.slice(1).split("/");
  const name = VIEWS.has(asked) ? asked : "spend";
  const [notice, waiting] = [h("p.notice.bad", { role: "alert" }), h("span.badge.warn")];

  async function update() {
    try {
      const latest = await ask("admin/status");
      waiting.textContent = latest.approvals_pending || "";
      notice.textContent = troubleWith(latest);
      await view.refresh(latest);
    } catch (error) {
      if (error.status === 401) signIn("That key is no longer valid.");
      else notice.textContent = error instanceof TypeError ? "The gateway can't be reached." : error.message;
    }
  }

  const view = VIEWS.get(name)(status, new URLSearchParams(`is=${argument}`).get("is"), update);
  const links = [...VIEWS.keys()].map((each) =>
    h("a", { href: `#${each}`, "aria-current": each === name && "page" }, each[0].toUpperCase() + each.slice(1), each === "approvals" && waiting));
  document.title = `${view.title} · Scallion`;
  document.body.replaceChildren(h("div.shell", {},
    h("aside", {}, brand(), h("nav", {}, links), h("div.account", {},
      h("p.quiet", {}, `${status.key.name} · ${status.key.role}`),
      h("div.row", {}, h("button.small", { onclick: switchTheme }, "Theme"), h("button.small", { onclick: () => signIn() }, "Sign out")))),
    h("main", {}, h("header.row.apart", {}, h("h1", {}, view.title), view.tools), notice, view.body)));
  for (let first = true; own === visit; first = false) {
    if (first || !document.hidden) await update();
    await new Promise((resolve) => setTimeout(resolve, view.seconds * 1000));
  }
}

if (localStorage.getItem("theme")) document.documentElement.dataset.theme = localStorage.getItem("theme");
addEventListener("hashchange", show);
show();
