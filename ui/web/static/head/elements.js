// The custom elements that the server's HTML uses. See markup.py.
(() => {
  // <tp-time datetime="…">: shows a time in the browser's zone, in a shadow root that no redrawing resets.
  customElements.define(
    "tp-time",
    class extends HTMLElement {
      static observedAttributes = ["datetime"];

      attributeChangedCallback(name, before, value) {
        const when = new Date(value);
        const year = when.getFullYear() === new Date().getFullYear() ? undefined : "numeric";
        const parts = { year, month: "short", day: "numeric", hour: "2-digit", minute: "2-digit" };
        (this.shadowRoot ?? this.attachShadow({ mode: "open" })).textContent = when.toLocaleString([], parts);
      }
    },
  );

  // <tp-cause label="…" message="…">: repeats an error under the control that caused it, until that is changed.
  customElements.define(
    "tp-cause",
    class extends HTMLElement {
      static observedAttributes = ["label", "message"];

      connectedCallback() {
        this.mark();
      }

      attributeChangedCallback() {
        if (this.isConnected) this.mark();
      }

      disconnectedCallback() {
        delete this.control?.dataset.problem;
      }

      mark() {
        this.disconnectedCallback();
        const tab = this.closest("#tp-tabs > [role=tabpanel]");
        const labels = tab?.querySelectorAll("[data-testid=block-info], .tp-field span") ?? [];
        const named = [...labels].filter((label) => label.textContent.trim() === this.getAttribute("label"));
        const control = (named.find((label) => label.offsetParent) ?? named[0])?.closest(".tp-field, .block");
        if (!control) return;
        this.control = control;
        control.dataset.problem = this.getAttribute("message");
        control.addEventListener("input", () => delete control.dataset.problem, { once: true });
        for (let fold = control; (fold = fold.parentElement.closest(".gr-accordion, details")); ) {
          fold.open = true;
          fold.querySelector(":scope > .label-wrap:not(.open)")?.click();
        }
        control.dispatchEvent(new Event("tp-problem", { bubbles: true }));
      }
    },
  );
})();
