// The chat's messages. Gradio provides `element`, `trigger`, `props` and `watch`. See chat/log.py.

const messages = element.querySelector(".tp-messages");
let version = null;

// The editor stays until the server has taken its text, and comes back if that is refused later.
function openEditor(index, text) {
  const message = messages.children[index];
  if (!message || message.querySelector("form")) return;
  const form = document.createElement("form");
  form.innerHTML = `<textarea aria-label="Edited message" rows="3"></textarea>
    <button class="tp-action">Resend</button> <button class="tp-action" type="reset">Cancel</button>`;
  const area = form.querySelector("textarea");
  area.value = text ?? message.dataset.text;
  form.onreset = () => form.remove();
  form.onsubmit = (event) => {
    event.preventDefault();
    trigger("action", { action: "resend", index, text: area.value });
  };
  message.prepend(form);
  area.focus();
}

function apply(change) {
  if (!change || change.version === version) return;
  if (change.keep && change.base !== version) return trigger("stale");
  while (messages.children.length > change.keep) messages.lastChild.remove();
  messages.insertAdjacentHTML("beforeend", change.html);
  version = change.version;
  messages.children[change.accepted]?.querySelector("form")?.remove();
  if (change.refused) openEditor(...change.refused);
  if (change.toEnd) element.dispatchEvent(new Event("tp-to-end", { bubbles: true }));
}

element.addEventListener("click", (event) => {
  const { prompt } = event.target.closest("[data-prompt]")?.dataset ?? {};
  if (prompt) trigger("action", { action: "try", text: prompt });
  if (event.target.dataset.action !== "edit") return;
  event.preventDefault();
  openEditor(Number(event.target.dataset.index));
});
element.addEventListener("submit", (event) => {
  if (!event.target.matches(".tp-results")) return;
  event.preventDefault();
  trigger("action", { action: "results", results: [...event.target.querySelectorAll("textarea")].map((area) => area.value) });
});
watch("value", () => apply(props.value));
apply(props.value);
