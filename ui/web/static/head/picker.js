// The menu of a target picker. See picker.py.

window.tokenpacePicker = ({ element, trigger, watch }) => {
  const picker = element.closest(".tp-picker");
  const menu = element.querySelector(".tp-menu");
  const search = menu.querySelector("input");
  const box = () => picker.querySelector(".tp-hidden input");
  const browse = () => trigger("browse", { target_text: box().value });
  let wasOpen = false;

  function choose(target, stay) {
    box().value = target;
    box().dispatchEvent(new Event("input", { bubbles: true }));
    if (stay) browse();
    else {
      menu.hidePopover();
      tokenpace.focusMessage();
    }
  }

  // Up and down go through a list, and left and right between the models and the ways to run them.
  function move(event) {
    const lists = [...menu.querySelectorAll("section")].map((section) =>
      [...section.querySelectorAll("[data-target], summary, a")].filter((entry) => entry.checkVisibility()),
    );
    const side = Math.max(0, lists.findIndex((list) => list.includes(event.target)));
    const list = [...(search && !side ? [search] : []), ...(lists[side] ?? [])];
    const chosenIn = (other) => event.target !== search && (other?.find((entry) => entry.ariaCurrent === "true") ?? other?.[0]);
    const next = {
      ArrowDown: list[list.indexOf(event.target) + 1],
      ArrowUp: list[list.indexOf(event.target) - 1] ?? search,
      ArrowLeft: chosenIn(lists[side - 1]),
      ArrowRight: chosenIn(lists[side + 1]),
    }[event.key];
    if (!next) return;
    event.preventDefault();
    next.focus();
  }

  function filter() {
    const words = search?.value.toLowerCase().split(/\s+/) ?? [];
    for (const entry of menu.querySelectorAll("section:first-child [data-target]")) {
      const text = `${entry.dataset.target} ${entry.textContent}`.toLowerCase();
      entry.hidden = !words.every((word) => text.includes(word));
    }
  }

  // A press outside the menu closes it before the click arrives, which must not open it again.
  picker.addEventListener("pointerdown", () => (wasOpen = menu.matches(":popover-open")));
  picker.addEventListener("click", ({ target, detail }) => {
    const entry = target.closest("[data-target]");
    const button = target.closest(".tp-pick");
    if (target.closest(".tp-menu a")) menu.hidePopover();
    if (entry) choose(entry.dataset.target, "stay" in entry.dataset);
    if (!button || (wasOpen && detail)) return;
    if (search) search.value = "";
    filter();
    menu.showPopover();
    const { left, bottom } = button.getBoundingClientRect();
    const top = Math.max(8, Math.min(bottom + 4, innerHeight - 360));
    // Not on the menu itself, whose attributes Gradio resets when its content comes.
    picker.style.setProperty("--top", `${top}px`);
    picker.style.setProperty("--left", `${Math.max(8, Math.min(left, innerWidth - menu.offsetWidth - 8))}px`);
    if (matchMedia("(hover: hover)").matches) search?.focus();
    browse();
  });

  picker.addEventListener("keydown", (event) => menu.matches(":popover-open") && move(event));
  search?.addEventListener("input", filter);
  search?.addEventListener("keydown", (event) => {
    const typed = search.value.trim();
    if (event.key !== "Enter" || event.isComposing) return;
    event.preventDefault(); // the key would go on to press whatever gets the focus
    if (!typed) return;
    const found = menu.querySelector("section:first-child [data-target]:not([hidden])");
    if (found && !/[/\\@]/.test(typed)) choose(found.dataset.target, "stay" in found.dataset);
    else choose(typed, !typed.includes("@"));
  });
  watch("value", filter);
};
