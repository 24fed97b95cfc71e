// What every tab relies on: the open tab in the address, and what this tab of the browser remembers.
(() => {
  const forms = new Map();

  window.tokenpace = {
    // Storage can be full, or forbidden in a frame. The page then works without it.
    keep(key, value) {
      try {
        sessionStorage.setItem(key, JSON.stringify(value));
      } catch {}
    },
    kept(key) {
      try {
        return JSON.parse(sessionStorage.getItem(key));
      } catch {
        return null;
      }
    },
    isOpen: (tab) => wanted() === tab,
    namedItem: (tab) => (wanted() === tab && decodeURIComponent(location.hash.split("/")[1] ?? "")) || "",
    startingItem(tab) {
      return this.namedItem(tab) || this.kept(`tokenpace-item-${tab}`) || "";
    },
    restoreForm(tab, fields, values) {
      const kept = this.kept(`tokenpace-form-${tab}`) ?? {};
      const offered = (value, choices) => !choices || [value].flat().every((one) => choices.includes(one));
      forms.set(tab, fields);
      const restored = fields.map(([name, choices], place) =>
        name in kept && offered(kept[name], choices) ? kept[name] : values[place],
      );
      const item = this.startingItem(tab.toLowerCase());
      return restored.length ? [...restored, item] : item;
    },
    saveForm(tab, values) {
      const named = forms.get(tab)?.map(([name], place) => [name, values[place]]);
      if (named) this.keep(`tokenpace-form-${tab}`, Object.fromEntries(named));
    },
    restored(address) {
      document.querySelector(`#${address} .tp-hidden`).dispatchEvent(new Event("tp-restored"));
    },
  };

  // Once a call has failed, Gradio runs no listener until it reloads, so typing is also followed without it.
  addEventListener("input", ({ target }) => {
    for (const [tab, fields] of forms) {
      const [name] = fields.find(([, , box]) => box && target.closest(`.${box}`)) ?? [];
      const key = `tokenpace-form-${tab}`;
      if (name) tokenpace.keep(key, { ...tokenpace.kept(key), [name]: target.value });
    }
  });

  const tabs = () => [...document.querySelectorAll("#tp-tabs > .tab-wrapper [role=tab]")];
  const nameOf = (tab) => tab.textContent.trim().toLowerCase();
  const wanted = () => location.hash.slice(1).split("/")[0] || "chat";

  function followAddress() {
    const tab = tabs().find((tab) => nameOf(tab) === wanted());
    if (tab && tab.ariaSelected !== "true") tab.click();
    dispatchEvent(new Event("tp-address"));
  }

  function followTabs() {
    const open = tabs().find((tab) => tab.ariaSelected === "true");
    if (!open || nameOf(open) === wanted()) return;
    history.pushState(null, "", `#${nameOf(open)}`);
    dispatchEvent(new Event("tp-address"));
  }

  tokenpace.start = () => {
    if (!tabs().length) return setTimeout(tokenpace.start, 20);
    followAddress();
    addEventListener("hashchange", followAddress);
    const selection = { subtree: true, attributeFilter: ["aria-selected"] };
    new MutationObserver(followTabs).observe(document.querySelector("#tp-tabs > .tab-wrapper"), selection);
  };

  // The next person to log in here must not find this one's text.
  addEventListener("submit", ({ target }) => {
    if (target.getAttribute("action") !== "logout") return;
    forms.clear();
    sessionStorage.clear();
  });
})();
