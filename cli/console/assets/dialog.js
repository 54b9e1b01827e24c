// Every change goes through this dialog: it says what will happen, and takes who does it and why.

let toastTimer;

function toast(text) {
  fill(part("toast"), html("p", "", text));
  clearTimeout(toastTimer);
  toastTimer = setTimeout(() => fill(part("toast")), 5000);
}

/**
 * `request` gives what to send, and `done` what to say afterwards. Both run once it is confirmed.
 * The request names the position at which the page was read, since the log may move meanwhile.
 */
function propose({ title, says, body = [], label, isDanger, route = "act", request, done }) {
  const [dialog, seen] = [part("dialog"), service.position];
  const by = input({ name: "by", required: "", maxlength: 256, pattern: ".*\\S.*" });
  by.value = localStorage.by ?? service.login;
  const reason = input({ name: "reason", maxlength: 4000, placeholder: "Optional" });
  const refusal = withAttributes(html("p", "refusal"), { role: "alert" });
  const go = label && html("button", isDanger ? "danger" : "primary", label);
  const form = html(
    "form",
    "",
    withAttributes(html("h2", "", title), { id: "dialog-title" }),
    html("p", "says", ...[says].flat()),
    ...body,
    go && html("div", "author", labelled("Who", by), labelled("Why", reason)),
    refusal,
    html(
      "div",
      "buttons",
      button("Close", "", () => dialog.close()),
      go,
    ),
  );
  let isSending = false;
  form.onsubmit = async (event) => {
    event.preventDefault();
    if (isSending) return;
    [isSending, refusal.textContent, localStorage.by] = [true, "", by.value];
    go.setAttribute("aria-busy", true);
    try {
      const answer = await ask(route, { seen, by: by.value, reason: reason.value, ...request() });
      if (form.isConnected) dialog.close();
      toast(done(answer));
      refresh();
    } catch (error) {
      const lost = "The console did not answer, so this may or may not have been done.";
      const text = error.status ? capital(error.message) : lost;
      if (form.isConnected && dialog.open) refusal.textContent = visible(text);
      else toast(text);
    }
    isSending = false;
    go.removeAttribute("aria-busy");
  };
  dialog.replaceChildren(form);
  dialog.showModal();
  (form.querySelector("textarea, select, [type=number]") ?? (go ? reason : dialog)).focus();
}

part("dialog").addEventListener("keydown", (event) => {
  if (event.key === "Escape") event.stopPropagation(); // The report would take it for its own.
  if (event.key === "Enter" && event.repeat) event.preventDefault(); // Still held from opening this.
});
