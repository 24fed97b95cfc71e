// The Chat tab: its frame, its messages and its list of saved chats. See tabs/chat/.

// The frame has the tab's height, its side panels and its scrolling.
window.tokenpaceChat = ({ element }) => {
  const chat = element.closest("#tp-chat");
  const roomy = { chats: matchMedia("(min-width: 900px)"), settings: matchMedia("(min-width: 1200px)") };

  // With room, a panel stays as it was left. Without, it is a drawer over the chat, closed at first.
  function show(panel, open) {
    chat.toggleAttribute(`data-${panel}`, open);
    element.querySelector(`[data-panel=${panel}]`).ariaExpanded = open;
  }

  function closeDrawers(except) {
    for (const panel in roomy) if (!roomy[panel].matches && panel !== except) show(panel, false);
  }

  for (const panel in roomy) {
    const arrange = () => show(panel, roomy[panel].matches && (tokenpace.kept(`tokenpace-${panel}`) ?? true));
    roomy[panel].addEventListener("change", arrange);
    arrange();
    tokenpace.ready.then(arrange);
  }

  chat.addEventListener("click", ({ target }) => {
    const { panel } = target.closest("[data-panel]")?.dataset ?? {};
    if (panel || target.closest("#tp-middle, #tp-bar, #tp-new, #tp-saved a")) closeDrawers(panel);
    if (target.closest("#tp-new, #tp-saved a, [data-prompt], [data-action=regenerate], [data-action=continue]")) tokenpace.focusMessage();
    if (!panel) return;
    const open = !chat.hasAttribute(`data-${panel}`);
    show(panel, open);
    if (roomy[panel].matches) tokenpace.keep(`tokenpace-${panel}`, open);
  });
  chat.addEventListener("tp-problem", ({ target }) => {
    if (!target.closest("#tp-settings")) return;
    show("settings", true);
    target.scrollIntoView({ block: "center" });
  });

  // The chat takes what the header and the notices leave of the window.
  const fit = () => chat.offsetParent && chat.style.setProperty("--above", `${chat.getBoundingClientRect().top + scrollY}px`);
  new ResizeObserver(() => requestAnimationFrame(fit)).observe(chat.closest("#tp-tabs").parentElement);

  // Keeps the end in view, unless the reader has scrolled up or is busy with a message.
  (function follow() {
    const log = chat.querySelector("#tp-log");
    if (!log?.querySelector("#tp-live")) return setTimeout(follow, 20);
    let following = true;
    let lastTop = 0;
    const toEnd = () => following && !log.querySelector(".tp-user form") && (log.scrollTop = log.scrollHeight);
    log.addEventListener("scroll", () => {
      const atEnd = log.scrollHeight - log.scrollTop - log.clientHeight < 40;
      following = atEnd || (following && log.scrollTop >= lastTop);
      lastTop = log.scrollTop;
    });
    log.addEventListener("tp-to-end", () => {
      following = true;
      toEnd();
    });
    const sizes = new ResizeObserver(toEnd);
    for (const part of [log, ...log.children]) sizes.observe(part);
  })();
};

window.tokenpaceTranscript = ({ element, trigger, props, watch }) => {
  const { make } = tokenpace;
  const messages = element.querySelector(".tp-messages");
  const textOf = (message) => JSON.parse(message.dataset.text);
  let shown = {};

  // An edit is kept until the chat has it, so that neither a reload nor a refusal loses it.
  const keepEdit = (edit) => tokenpace.keep(`tokenpace-edit-${shown.chat}`, edit);

  function openEditor(edit) {
    const message = messages.children[edit.index];
    if (!message || message.querySelector("form")) return;
    for (const other of messages.querySelectorAll(".tp-user form")) other.remove();
    const area = make("textarea", { ariaLabel: "Edited message", rows: 3, value: edit.text });
    const parts = [...message.querySelectorAll("[data-part]")].filter(({ dataset }) => !edit.removed.includes(dataset.part));
    const chips = parts.map((part) =>
      tokenpace.chip(part.alt ?? part.textContent, part.src, ({ target }) => {
        edit.removed.push(part.dataset.part);
        keepEdit(edit);
        target.parentElement.remove();
      }),
    );
    const button = (textContent, type) => make("button", { className: "tp-action", textContent, type });
    const form = make("form", {}, make("div", { className: "tp-tray" }, ...chips), area, button("Resend", "submit"), " ", button("Cancel", "reset"));
    area.oninput = () => keepEdit(Object.assign(edit, { text: area.value }));
    form.onreset = () => {
      keepEdit(null);
      form.remove();
    };
    form.onsubmit = () => {
      keepEdit(Object.assign(edit, { sent: true }));
      trigger("action", { action: "resend", ...edit });
    };
    message.prepend(form);
    return area;
  }

  function restoreDrafts() {
    for (const box of messages.querySelectorAll("[data-draft]")) box.value ||= tokenpace.kept(`tokenpace-${box.dataset.draft}`) ?? "";
    const edit = tokenpace.kept(`tokenpace-edit-${shown.chat}`);
    const message = edit && messages.children[edit.index];
    const taken = message && edit.sent && textOf(message).endsWith(edit.text);
    if (taken) message.querySelector("form")?.remove();
    else if (message) openEditor(edit);
    if (taken && !shown.busy) keepEdit(null);
  }

  function apply() {
    const change = props.value;
    if (!change || change.version === shown.version) return;
    if (change.keep && change.base !== shown.version) return trigger("stale");
    while (messages.children.length > change.keep) messages.lastChild.remove();
    messages.insertAdjacentHTML("beforeend", change.html);
    if (change.chat !== shown.chat) messages.querySelector(".tp-user form")?.remove();
    shown = change;
    element.closest("#tp-log").removeAttribute("data-opening");
    restoreDrafts();
    if (change.toEnd) element.dispatchEvent(new Event("tp-to-end", { bubbles: true }));
  }

  element.addEventListener("click", (event) => {
    const { prompt } = event.target.closest("[data-prompt]")?.dataset ?? {};
    if (prompt) trigger("action", { action: "try", text: prompt });
    if (event.target.dataset.action !== "edit") return;
    event.preventDefault();
    openEditor({ index: Number(event.target.dataset.index), text: textOf(event.target.closest(".tp-message")), removed: [] })?.focus();
  });
  element.addEventListener("input", ({ target }) => target.dataset.draft && tokenpace.keep(`tokenpace-${target.dataset.draft}`, target.value));
  element.addEventListener("submit", (event) => {
    event.preventDefault();
    tokenpace.focusMessage();
    if (!event.target.matches(".tp-results")) return;
    trigger("action", { action: "results", results: [...event.target.querySelectorAll("textarea")].map((area) => area.value) });
  });
  addEventListener("focus", () => shown.version && !shown.busy && trigger("look"));
  // Until a chat that the address names has come, the page must not look as if it were empty.
  element.closest("#tp-log").toggleAttribute("data-opening", Boolean(tokenpace.namedItem("chat")));
  tokenpacePanel({ element, trigger });
  watch("value", apply);
  apply();
};

window.tokenpaceSavedChats = ({ element, trigger, props, watch }) => {
  const { make } = tokenpace;
  const keepRename = (rename) => tokenpace.keep("tokenpace-rename", rename);
  let form = null;
  let lastExport = null;
  let typing = false;

  // The menu is made here, so that the list that is sent stays small.
  function openMenu(id, typed) {
    const name = make("input", { ariaLabel: "Name of the chat", value: typed });
    const actions = { markdown: "Export Markdown", json: "Export JSON", delete: "Delete" };
    form = make("form", {}, name, make("button", { className: "tp-action", textContent: "Rename" }));
    for (const [action, textContent] of Object.entries(actions)) {
      form.appendChild(make("button", { type: "button", className: "tp-action", textContent })).dataset.action = action;
    }
    form.dataset.chat = id;
    name.oninput = () => keepRename({ id, name: name.value });
    form.onsubmit = (event) => {
      event.preventDefault();
      trigger("manage", { action: "rename", id, name: name.value });
      closeMenu();
    };
    placeMenu();
  }

  function closeMenu() {
    form?.remove();
    form = null;
    keepRename(null);
  }

  // Gradio removes the menu whenever the list is redrawn, as when a reply ends.
  function placeMenu() {
    const rename = tokenpace.kept("tokenpace-rename");
    if (!form) return rename && openMenu(rename.id, rename.name);
    if (form.isConnected) return;
    [...element.querySelectorAll("li")].find((item) => item.dataset.id === form.dataset.chat)?.append(form);
    if (typing) form.querySelector("input").focus();
  }

  addEventListener("focusin", ({ target }) => (typing = target === form?.querySelector("input")));
  element.addEventListener("click", ({ target }) => {
    const item = target.closest("li");
    const { action } = target.dataset;
    const title = item?.querySelector("b").textContent;
    if (action === "menu") {
      const wasOpen = item.contains(form);
      closeMenu();
      if (!wasOpen) openMenu(item.dataset.id, title);
      form?.scrollIntoView({ block: "nearest" });
    } else if (action === "delete") {
      if (!confirm(`Delete “${title}”? Its runs stay in History.`)) return;
      closeMenu();
      trigger("action", { action, id: item.dataset.id });
    } else if (action) trigger("manage", { ...target.dataset, id: item?.dataset.id });
  });
  new MutationObserver(placeMenu).observe(element, { childList: true, subtree: true });
  watch("file", () => {
    if (!props.file || props.file.id === lastExport) return;
    lastExport = props.file.id;
    const href = URL.createObjectURL(new Blob([props.file.text], { type: "application/octet-stream" }));
    make("a", { href, download: props.file.name }).click();
    setTimeout(() => URL.revokeObjectURL(href), 60_000);
  });
};
