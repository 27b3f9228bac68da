// The console's entry point: signing in, the frame around the views, and their refreshing.
//
// The URL's hash names the view, as in `#spend/search`. A view is a function of the gateway's status, the
// argument after the slash, and a function that updates the page now. It returns
// `{ title, tools, body, refresh, refreshSeconds }`, and `refresh` is called with each later status.

import { approvals } from "./approvals.js";
import { keys } from "./keys.js";
import { spend } from "./spend.js";
import { traffic } from "./traffic.js";
import { actionHandler, callAdmin, errorNotice, field, h, session } from "./ui.js";

const VIEWS = new Map(Object.entries({ spend, traffic, keys, approvals }));
const RETRY_MILLISECONDS = 2000;
const PRINTABLE_ASCII = /^[ -~]+$/;

// Each navigation adds one. A page stops refreshing once the count is no longer its own.
let navigationCount = 0;

const brand = () => h("div.brand", {}, h("img", { src: "console/icon.svg", alt: "" }), "Scallion");

function showSignIn(reason = "") {
  session.key = null;
  navigationCount += 1;
  const input = h("input", { type: "password", required: true, autocomplete: "current-password" });
  const notice = errorNotice(reason);
  const submit = actionHandler(notice, () => {
    session.key = input.value.trim();
    return navigate();
  });
  document.body.replaceChildren(
    h("form.card.stack.sign-in", { onsubmit: submit },
      brand(),
      field("Admin key", input),
      notice,
      h("button.primary", {}, "Sign in")));
  input.focus();
}

function switchTheme() {
  const root = document.documentElement;
  const systemIsDark = matchMedia("(prefers-color-scheme: dark)").matches;
  const isDark = root.dataset.theme ? root.dataset.theme === "dark" : systemIsDark;
  root.dataset.theme = isDark ? "light" : "dark";
  localStorage.setItem("theme", root.dataset.theme);
}

const LOSS_SHOWN_MILLISECONDS = 24 * 60 * 60 * 1000;

function problemIn(status) {
  if (!status.store_up) return "The store is down.";
  if (status.config.error) return `The config file was refused, and the one before it is serving:\n${status.config.error}`;
  const loss = status.store_loss;
  if (loss && Date.now() - Date.parse(loss.noticed) < LOSS_SHOWN_MILLISECONDS) return loss.message;
  return "";
}

// Shows what the URL asks for, once the gateway has accepted the key.
async function navigate() {
  if (!session.key) return showSignIn();
  navigationCount += 1;
  const ownCount = navigationCount;
  const isCurrent = () => ownCount === navigationCount;

  let status;
  try {
    status = await callAdmin("admin/status");
  } catch (error) {
    // A key that can't be put in a header fails before any request is sent.
    if (error.status === 401 || !PRINTABLE_ASCII.test(session.key)) return showSignIn("That is not an admin key.");
    const notice = errorNotice("The gateway can't be reached. Trying again.");
    document.body.replaceChildren(h("div.card.stack.sign-in", {}, brand(), notice));
    setTimeout(() => {
      if (isCurrent()) navigate();
    }, RETRY_MILLISECONDS);
    return;
  }
  if (isCurrent()) await showView(status, isCurrent);
}

// Draws the view, and refreshes it for as long as it is the current one and the tab can be seen.
async function showView(status, isCurrent) {
  const { name, argument } = parseHash();
  const notice = errorNotice();
  const pendingBadge = h("span.badge.warn");

  async function update() {
    try {
      const latest = await callAdmin("admin/status");
      pendingBadge.textContent = latest.approvals_pending || "";
      notice.textContent = problemIn(latest);
      await view.refresh(latest);
    } catch (error) {
      if (error.status === 401) showSignIn("That key is no longer valid.");
      else notice.textContent = error instanceof TypeError ? "The gateway can't be reached." : error.message;
    }
  }

  const makeView = VIEWS.get(name);
  const view = makeView(status, argument, update);
  const header = h("header.row.apart", {}, h("h1", {}, view.title), view.tools);
  document.title = `${view.title} · Scallion`;
  document.body.replaceChildren(
    h("div.shell", {}, sidebar(status, name, pendingBadge), h("main", {}, header, notice, view.body)));

  for (let first = true; isCurrent(); first = false) {
    if (first || !document.hidden) await update();
    await new Promise((resolve) => setTimeout(resolve, view.refreshSeconds * 1000));
  }
}

function parseHash() {
  const [name, encoded = ""] = location.hash.slice(1).split("/");
  // Unlike decodeURIComponent, this doesn't throw for a malformed escape.
  const argument = new URLSearchParams(`argument=${encoded}`).get("argument");
  return { name: VIEWS.has(name) ? name : "spend", argument };
}

function sidebar(status, currentName, pendingBadge) {
  const links = [...VIEWS.keys()].map((name) => {
    const label = name[0].toUpperCase() + name.slice(1);
    const attributes = { href: `#${name}`, "aria-current": name === currentName ? "page" : null };
    return h("a", attributes, label, name === "approvals" ? pendingBadge : null);
  });
  return h("aside", {},
    brand(),
    h("nav", {}, links),
    h("div.account", {},
      h("p.quiet", {}, `${status.key.name} · ${status.key.role}`),
      h("div.row", {},
        h("button.small", { onclick: switchTheme }, "Theme"),
        h("button.small", { onclick: () => showSignIn() }, "Sign out"))));
}

const savedTheme = localStorage.getItem("theme");
if (savedTheme) document.documentElement.dataset.theme = savedTheme;
addEventListener("hashchange", navigate);
navigate();
