// The list of saved chats. Gradio provides `element`, `trigger`, `props` and `watch`. See chat/saved.py.

// Made here, so that the list that is sent stays small.
function toggleMenu(item) {
  const wasOpen = item.querySelector("form");
  element.querySelector("form")?.remove();
  if (wasOpen) return;
  const form = document.createElement("form");
  form.innerHTML = `<input aria-label="Name of the chat"><button class="tp-action">Rename</button>
    <button type="button" class="tp-action" data-action="markdown">Export Markdown</button>
    <button type="button" class="tp-action" data-action="json">Export JSON</button>
    <button type="button" class="tp-action" data-action="delete">Delete</button>`;
  const name = form.querySelector("input");
  name.value = item.querySelector("b").textContent;
  form.onsubmit = (event) => {
    event.preventDefault();
    trigger("manage", { action: "rename", id: item.dataset.id, name: name.value });
  };
  item.append(form);
  form.scrollIntoView({ block: "nearest" });
}

element.addEventListener("click", ({ target }) => {
  const item = target.closest("li");
  const { action } = target.dataset;
  const question = () => `Delete “${item.querySelector("b").textContent}”? Its runs stay in History.`;
  if (action === "menu") toggleMenu(item);
  else if (action === "delete") confirm(question()) && trigger("action", { action, id: item.dataset.id });
  else if (action) trigger("manage", { ...target.dataset, id: item?.dataset.id });
});

let lastExport = null;
watch("file", () => {
  if (!props.file || props.file.id === lastExport) return;
  lastExport = props.file.id;
  const href = URL.createObjectURL(new Blob([props.file.text], { type: "application/octet-stream" }));
  Object.assign(document.createElement("a"), { href, download: props.file.name }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60_000);
});
