// The Chat tab's frame: its height, its side panels and its scrolling. Gradio provides `element`.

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
}

chat.addEventListener("click", ({ target }) => {
  const { panel } = target.closest("[data-panel]")?.dataset ?? {};
  if (panel || target.closest("#tp-middle, #tp-bar, #tp-new, #tp-saved a")) closeDrawers(panel);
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
  log.addEventListener("tp-to-end", () => toEnd((following = true)));
  const sizes = new ResizeObserver(toEnd);
  for (const part of [log, ...log.children]) sizes.observe(part);
})();
