// Keeps the open tab in the address, and remembers forms and drafts for as long as this tab of the browser is open.
(() => {
  const forms = new Map();

  window.tokenpace = {
    // Nothing is read or kept until connection.js knows who is logged in. The storage can also be full or forbidden.
    keep(key, value) {
      try {
        if (!this.identified) return;
        sessionStorage.removeItem(key);
        if (value !== null) sessionStorage.setItem(key, JSON.stringify(value));
      } catch {}
    },
    kept(key) {
      try {
        return this.identified ? JSON.parse(sessionStorage.getItem(key)) : null;
      } catch {
        return null;
      }
    },
    ready: new Promise((resolve) => addEventListener("tp-identified", resolve)),
    make: (tag, fields, ...children) => {
      const element = Object.assign(document.createElement(tag), fields);
      element.append(...children);
      return element;
    },
    // Shows a file's name, or a picture, with a button that removes it.
    chip(name, picture, remove) {
      const content = picture ? this.make("img", { src: picture, alt: "" }) : this.make("span", { className: "tp-file" }, name);
      const button = this.make("button", { type: "button", ariaLabel: `Remove ${name}`, onclick: remove }, "×");
      return this.make("span", { className: "tp-chip" }, content, button);
    },
    // On a touch screen, the keyboard would cover the reply.
    focusMessage() {
      const box = [...document.querySelectorAll(".tp-composer textarea")].find((box) => box.offsetParent);
      if (matchMedia("(hover: hover)").matches) box?.focus({ preventScroll: true });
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

  window.tokenpaceShell = () => {
    if (!tabs().length) return setTimeout(tokenpaceShell, 20);
    followAddress();
    addEventListener("hashchange", followAddress);
    const selection = { subtree: true, attributeFilter: ["aria-selected"] };
    new MutationObserver(followTabs).observe(document.querySelector("#tp-tabs > .tab-wrapper"), selection);
  };

  // Gradio ignores a click while the last one is being answered, but not one that comes sooner than that call begins.
  const ignoreSecond = (event) => event.detail > 1 && event.target.closest("button.primary") && event.stopPropagation();
  addEventListener("click", ignoreSecond, { capture: true });
})();
