// Everything on the page is made here, from elements and text nodes. No text is ever parsed as markup.

export function h(tag, attributes = {}, ...children) {
  const [name, ...classes] = tag.split(".");
  const drawn = ["svg", "rect", "line", "text", "title"].includes(name);
  const node = drawn ? document.createElementNS("http://www.w3.org/2000/svg", name) : document.createElement(name);
  node.classList.add(...classes);
  for (const [key, value] of Object.entries(attributes)) {
    if (key.startsWith("on")) node.addEventListener(key.slice(2), value);
    else if (value !== false && value != null) node.setAttribute(key, value);
  }
  node.append(...children.flat().filter((child) => child != null && child !== false));
  return node;
}

export const session = {
  get key() { return sessionStorage.getItem("key"); },
  set key(key) { key ? sessionStorage.setItem("key", key) : sessionStorage.removeItem("key"); },
};

export async function ask(path, method = "GET", body) {
  const headers = { authorization: `Bearer ${session.key}` };
  const response = await fetch(path, { method, headers, body, cache: "no-store" });
  const text = await response.text();
  if (response.ok) return path === "metrics" ? text : parse(text);
  const said = text.startsWith("{") && JSON.parse(text).error?.message;
  throw Object.assign(new Error(said || `The gateway answered HTTP ${response.status}.`), { status: response.status });
}

// An approver must see a long number, such as an account's, as it is and not rounded.
function parse(text) {
  const exact = (_, value, context) =>
    context && Number.isInteger(value) && !Number.isSafeInteger(value) ? JSON.rawJSON(context.source) : value;
  return JSON.parse(text, exact);
}

// Characters that hide or reorder text are spelled out.
export const visible = (text) =>
  text.replace(/[\p{Cf}\p{Zl}\p{Zp}]/gu, (found) =>
    found.split("").map((unit) => `\\u${unit.charCodeAt(0).toString(16).padStart(4, "0")}`).join(""));

export const count = (number) =>
  number.toLocaleString("en", number < 1e5 ? { maximumFractionDigits: 1 } : { notation: "compact", maximumFractionDigits: 1 });
export const dollars = (number) =>
  `$${number.toLocaleString("en", number && number < 0.1 ? { maximumSignificantDigits: 2 } : { minimumFractionDigits: 2, maximumFractionDigits: 2 })}`;
export const moment = (time) => new Date(time).toLocaleString(undefined, { dateStyle: "medium", timeStyle: "short" });
export const sum = (rows, of) => rows.reduce((total, row) => total + of(row), 0);

export const card = (title, ...children) => h("section.card", {}, h("h2", {}, title), ...children);
export const field = (label, control) => h("label", {}, label, control);
export const figure = (label, value, note = "") =>
  h("div.card", {}, h("p.quiet", {}, label), h("p.figure", {}, value), h("p.caption", {}, note));

// A heading that begins with > is of a column of numbers.
export function table(headings, rows, whenEmpty) {
  if (!rows.length) return h("p.empty", {}, whenEmpty);
  const cell = (tag, at) => (headings[at].startsWith(">") ? `${tag}.number` : tag);
  return h("table", {},
    h("thead", {}, h("tr", {}, headings.map((text, at) => h(cell("th", at), {}, text.replace(/^>/, ""))))),
    h("tbody", {}, rows.map((row) => h("tr", {}, row.map((content, at) => h(cell("td", at), {}, content))))));
}

export function meter(part, tone) {
  const bar = h("div");
  bar.style.width = `${Math.min(part, 1) * 100}%`;
  return h(`div.meter.${tone}`, {}, bar);
}

// Runs a click's or a form's work once at a time, and shows what went wrong.
export function acting(notice, work) {
  let busy = false;
  return async (event) => {
    event.preventDefault();
    if (busy) return;
    [busy, notice.textContent] = [true, ""];
    try {
      await work();
    } catch (error) {
      notice.textContent = error.message;
    } finally {
      busy = false;
    }
  };
}
