// Runs once for each panel. Gradio provides `element` and `trigger`.

async function copy(text, button) {
  if (navigator.clipboard) {
    await navigator.clipboard.writeText(text);
  } else {
    // A page served over plain HTTP to another machine has no clipboard API.
    const area = Object.assign(document.createElement("textarea"), { value: text });
    document.body.append(area);
    area.select();
    document.execCommand("copy");
    area.remove();
  }
  button.classList.add("tp-done");
  setTimeout(() => button.classList.remove("tp-done"), 1200);
}

function openEditor(message, index) {
  if (message.querySelector("form")) return;
  const form = document.createElement("form");
  form.innerHTML = `<textarea aria-label="Edited message" rows="3"></textarea>
    <button class="tp-action">Resend</button> <button class="tp-action" type="reset">Cancel</button>`;
  const area = form.querySelector("textarea");
  area.value = message.dataset.text;
  form.onreset = () => form.remove();
  form.onsubmit = (event) => {
    event.preventDefault();
    form.remove();
    trigger("action", { action: "resend", index, text: area.value });
  };
  message.append(form);
  area.focus();
}

element.addEventListener("click", (event) => {
  const button = event.target.closest("[data-action]");
  if (!button) return;
  const { action, confirm, index } = button.dataset;
  const message = button.closest(".tp-message");
  if (action === "copy") copy(message.dataset.text, button);
  else if (action === "copy-code") copy(button.parentElement.querySelector("code").textContent, button);
  else if (action === "inspect") trigger("inspect", { ...button.dataset });
  else if (action === "edit") openEditor(message, index);
  else if (!confirm || window.confirm(confirm)) trigger("action", { ...button.dataset });
});
