// The token inspector's dialog. See inspector.py.

window.tokenpaceInspector = ({ element, trigger, props, watch }) => {
  const { make } = tokenpace;
  const dialog = element.querySelector("dialog");
  let pinned = null;
  let dismissing = false;

  function showAlternatives(token) {
    const list = element.querySelector(".tp-alternatives");
    const tokens = [...element.querySelectorAll(".tp-token")];
    const position = tokens.indexOf(token);
    const { about, options } = JSON.parse(token.dataset.choice);
    for (const other of element.querySelectorAll(".tp-token[tabindex='0']")) other.tabIndex = -1;
    token.tabIndex = 0;
    list.replaceChildren(make("p", {}, about));
    for (const [id, text, share, chosen] of options) {
      const onclick = () => trigger("branch", { run: list.dataset.run, position, token: id });
      const fields = { type: "button", className: "tp-action", ariaCurrent: chosen, onclick };
      list.append(make("button", fields, make("code", {}, text), ` ${share}`));
    }
  }

  function onToken(type, handle) {
    element.addEventListener(type, (event) => event.target.matches(".tp-token") && handle(event.target, event));
  }

  onToken("mouseover", (token) => pinned || showAlternatives(token));
  onToken("focusin", showAlternatives);
  // A click holds the list still, so that the pointer can cross other tokens on its way there.
  onToken("click", (token) => {
    pinned = pinned === token ? null : token;
    showAlternatives(token);
  });
  onToken("keydown", (token, event) => {
    const next = {
      ArrowLeft: token.previousElementSibling,
      ArrowRight: token.nextElementSibling,
      Enter: element.querySelector(".tp-alternatives button"),
    }[event.key];
    if (next) {
      event.preventDefault();
      next.focus();
    }
  });

  dialog.addEventListener("click", ({ target, clientX: x, clientY: y }) => {
    const { left, right, top, bottom } = dialog.getBoundingClientRect();
    const outside = target === dialog && (x < left || x > right || y < top || y > bottom);
    if (target.dataset.colouring) dialog.dataset.by = target.dataset.colouring;
    if (target.dataset.action === "close" || outside) dialog.close();
  });
  dialog.addEventListener("close", () => {
    dialog.replaceChildren();
    if (!props.value) return;
    dismissing = true; // what is still on its way must not open it again
    props.value = "";
    trigger("dismiss", {});
  });
  addEventListener("hashchange", () => dialog.close());
  addEventListener("tp-inspect", () => (dismissing = false));

  watch("value", () => {
    pinned = null;
    if (!props.value) return dialog.close();
    if (dismissing) return;
    dialog.innerHTML = props.value;
    if (!dialog.open) dialog.showModal();
    dialog.querySelector(".tp-token")?.focus();
  });
};
