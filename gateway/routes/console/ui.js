// What the views share: making elements, calling the admin routes, and formatting values.
//
// Everything on the page is made by `h`, from elements and text nodes. No text is ever parsed as markup.

const SVG_NAMESPACE = "http://www.w3.org/2000/svg";
const SVG_TAGS = ["svg", "rect", "line", "text", "title"];

// Makes an element, as in `h("button.small", { onclick: save }, "Save")`. The tag may have classes after dots.
// An attribute or a child that is false, null or undefined is left out, and a child may be an array.
export function h(tag, attributes = {}, ...children) {
  const [name, ...classes] = tag.split(".");
  const node = SVG_TAGS.includes(name) ? document.createElementNS(SVG_NAMESPACE, name) : document.createElement(name);
  node.classList.add(...classes);
  for (const [key, value] of Object.entries(attributes)) {
    if (key.startsWith("on")) node.addEventListener(key.slice(2), value);
    else if (isPresent(value)) node.setAttribute(key, value);
  }
  node.append(...children.flat().filter(isPresent));
  return node;
}

const isPresent = (value) => value != null && value !== false;

// The admin key, which is kept only for as long as the tab is open.
export const session = {
  get key() {
    return sessionStorage.getItem("key");
  },
  set key(key) {
    if (key) sessionStorage.setItem("key", key);
    else sessionStorage.removeItem("key");
  },
};

// Calls a route of the admin listener, and returns its JSON, or for `metrics` its text.
// An error that the gateway answers is thrown with its `status`.
export async function callAdmin(path, method = "GET", body) {
  const headers = { authorization: `Bearer ${session.key}` };
  const response = await fetch(path, { method, headers, body, cache: "no-store" });
  const text = await response.text();
  if (response.ok) return path === "metrics" ? text : parseExactly(text);
  const message = text.startsWith("{") ? JSON.parse(text).error?.message : "";
  const error = new Error(message || `The gateway answered HTTP ${response.status}.`);
  error.status = response.status;
  throw error;
}

// An approver must see a long number, such as an account's, as it is and not rounded.
function parseExactly(text) {
  return JSON.parse(text, (_, value, context) => {
    const isRounded = Number.isInteger(value) && !Number.isSafeInteger(value);
    return context && isRounded ? JSON.rawJSON(context.source) : value;
  });
}

// Spells out the characters that hide or reorder text.
export function escapeInvisible(text) {
  const escapeUnit = (unit) => `\\u${unit.charCodeAt(0).toString(16).padStart(4, "0")}`;
  return text.replace(/[\p{Cf}\p{Zl}\p{Zp}]/gu, (character) => character.split("").map(escapeUnit).join(""));
}

export function formatCount(number) {
  const notation = number < 100_000 ? "standard" : "compact";
  return number.toLocaleString("en", { notation, maximumFractionDigits: 1 });
}

export function formatDollars(number) {
  const isTiny = number && number < 0.1;
  const digits = isTiny ? { maximumSignificantDigits: 2 } : { minimumFractionDigits: 2, maximumFractionDigits: 2 };
  return `$${number.toLocaleString("en", digits)}`;
}

export const formatTime = (time) => new Date(time).toLocaleString(undefined, { dateStyle: "medium", timeStyle: "short" });
export const withoutZeroCents = (text) => text.replace(/\.00$/, "");
export const sum = (rows, valueOf) => rows.reduce((total, row) => total + valueOf(row), 0);

export const card = (title, ...children) => h("section.card", {}, h("h2", {}, title), ...children);
export const field = (label, control) => h("label", {}, label, control);
export const figure = (label, value, note = "") =>
  h("div.card", {}, h("p.quiet", {}, label), h("p.figure", {}, value), h("p.caption", {}, note));

// A line for an error. It is hidden while it is empty.
export const errorNotice = (text) => h("p.notice.bad", { role: "alert" }, text);

// A heading that begins with > is that of a column of numbers, which is aligned to the right.
export function table(headings, rows, textWhenEmpty) {
  if (!rows.length) return h("p.empty", {}, textWhenEmpty);
  const cell = (tag, column, content) => h(headings[column].startsWith(">") ? `${tag}.number` : tag, {}, content);
  const headCells = headings.map((text, column) => cell("th", column, text.replace(/^>/, "")));
  const bodyRows = rows.map((row) => h("tr", {}, row.map((content, column) => cell("td", column, content))));
  return h("table", {}, h("thead", {}, h("tr", {}, headCells)), h("tbody", {}, bodyRows));
}

// A bar that is filled to `fraction`. A tone is a class in console.css that gives a colour.
export function meter(fraction, tone) {
  const bar = h("div");
  bar.style.width = `${Math.min(fraction, 1) * 100}%`;
  return h(`div.meter.${tone}`, {}, bar);
}

// Makes a handler for a click or a form. It ignores events while `work` runs, and shows an error in `notice`.
export function actionHandler(notice, work) {
  let busy = false;
  return async (event) => {
    event.preventDefault();
    if (busy) return;
    busy = true;
    notice.textContent = "";
    try {
      await work();
    } catch (error) {
      notice.textContent = error.message;
    } finally {
      busy = false;
    }
  };
}
