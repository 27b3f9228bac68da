import { acting, ask, field, h, moment, visible } from "./ui.js";

const WHAT = { input: "An input", output: "A reply", tool_call: "A call of", tool_result: "A result of" };

export function approvals(status, _, update) {
  const [notice, list, cards] = [h("p.notice.good", { role: "status" }), h("div.view"), new Map()];
  const none = h("div.card", {}, h("p.empty", {}, "Nothing is waiting for a decision."));
  const mayDecide = status.key.role !== "viewer";

  // A card stays as it is, since somebody may be typing in it.
  async function refresh() {
    const waiting = (await ask("admin/approvals?limit=100")).approvals;
    for (const [id, node] of cards) if (!waiting.some((each) => each.id === id)) node.remove(), cards.delete(id);
    for (const each of waiting) if (!cards.has(each.id)) list.append(cards.set(each.id, request(each)).get(each.id));
    waiting.length ? none.remove() : list.append(none);
  }

  function request(approval) {
    const given = visible(JSON.stringify(approval.arguments, null, 2));
    const text = h("textarea", { rows: Math.min(given.split("\n").length, 20), readonly: !mayDecide, spellcheck: "false" }, given);
    const [reason, fault] = [h("input", { maxlength: 2000 }), h("p.notice.bad", { role: "alert" })];
    const deciding = (decision) => acting(fault, async () => {
      const edited = decision === "approve" && text.value !== given;
      if (edited) JSON.parse(text.value); // it is sent as it was typed, so that no number is rounded
      const fields = JSON.stringify({ decision, reason: reason.value }).slice(0, -1);
      await ask(`admin/approvals/${approval.id}`, "POST", `${fields}${edited ? `,"arguments":${text.value}` : ""}}`);
      notice.textContent = `${decision === "approve" ? "Approved" : "Denied"} ${approval.id}.`;
      await update();
    });
    const whose = [`Team ${approval.team}`, approval.agent && `agent ${approval.agent}`, approval.key && `key ${approval.key}`, `expires ${moment(approval.expires)}`];
    return h("section.card.stack", {},
      h("div", {}, h("h2", {}, `${WHAT[approval.point]} ${approval.tool}`), h("p", {}, visible(approval.reason)), h("p.quiet", {}, whose.filter(Boolean).join(" · "))),
      field("Arguments", text),
      fault,
      mayDecide && h("div.row", {},
        h("div.grow", {}, field("Reason, for the audit log", reason)),
        h("button.danger", { onclick: deciding("deny") }, "Deny"),
        h("button.primary", { onclick: deciding("approve") }, "Approve")));
  }

  return { title: "Approvals", body: h("div.view", {}, notice, list), refresh, seconds: 3 };
}
