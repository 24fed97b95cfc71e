// Handles the buttons of a panel, and passes on to the server those that need it. See markup.py.
(() => {
  async function copy(text, button) {
    if (navigator.clipboard) {
      await navigator.clipboard.writeText(text);
    } else {
      // A page served over plain HTTP to another machine has no clipboard API.
      const area = tokenpace.make("textarea", { value: text });
      document.body.append(area);
      area.select();
      document.execCommand("copy");
      area.remove();
    }
    button.classList.add("tp-done");
    setTimeout(() => button.classList.remove("tp-done"), 1200);
  }

  function togglePlain(message, button) {
    const shown = message.querySelector(".tp-source");
    if (shown) shown.remove();
    else message.prepend(tokenpace.make("div", { className: "tp-source tp-plain" }, JSON.parse(message.dataset.text)));
    button.ariaPressed = !shown;
  }

  function toggleDetails(message, button) {
    button.ariaExpanded = !message.querySelector(".tp-details").toggleAttribute("hidden");
  }

  window.tokenpacePanel = ({ element, trigger }) => {
    element.addEventListener("tp-ended", () => trigger("ended"));
    element.addEventListener("click", (event) => {
      const button = event.target.closest("[data-action]");
      if (!button || event.defaultPrevented) return;
      const { action, confirm } = button.dataset;
      const message = button.closest(".tp-message");
      if (action === "copy") copy(JSON.parse(message.dataset.text), button);
      else if (action === "copy-code") copy(button.parentElement.querySelector("code").textContent, button);
      else if (action === "plain") togglePlain(message, button);
      else if (action === "details" && message) toggleDetails(message, button);
      else if (action === "inspect") {
        dispatchEvent(new Event("tp-inspect"));
        trigger("inspect", { ...button.dataset });
      } else if (!confirm || window.confirm(confirm)) trigger("action", { ...button.dataset });
    });
  };
})();
