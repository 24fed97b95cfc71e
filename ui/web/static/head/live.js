// <tp-live source="…">: follows a stream of changes to its HTML. See live.py.
(() => {
  function patch(parent, wanted) {
    const old = [...parent.childNodes];
    const next = [...wanted.childNodes];
    next.forEach((node, place) => {
      const there = old[place];
      if (!there) parent.append(node);
      else if (there.isEqualNode(node)) return;
      else if (there.nodeType === Node.TEXT_NODE && node.nodeType === Node.TEXT_NODE) {
        // Appending lets the browser keep the lines that it has laid out.
        if (node.data.startsWith(there.data)) there.appendData(node.data.slice(there.length));
        else there.data = node.data;
      } else if (there.cloneNode().isEqualNode(node.cloneNode())) patch(there, node);
      else there.replaceWith(node);
    });
    for (const node of old.slice(next.length)) node.remove();
  }

  class Live extends HTMLElement {
    static observedAttributes = ["source"];

    connectedCallback() {
      this.follow();
    }

    attributeChangedCallback() {
      if (this.isConnected) this.follow();
    }

    disconnectedCallback() {
      this.changes?.close();
      this.source = null;
    }

    follow() {
      if (this.source === this.getAttribute("source")) return;
      this.changes?.close();
      this.source = this.getAttribute("source");
      const changes = (this.changes = new EventSource(this.source));
      const template = document.createElement("template");
      let html = "";
      changes.onmessage = (event) => {
        const [kept, rest] = JSON.parse(event.data);
        template.innerHTML = html = html.slice(0, kept) + rest;
        patch(this, template.content);
      };
      const end = () => {
        changes.close();
        this.dispatchEvent(new Event("tp-ended", { bubbles: true }));
      };
      changes.addEventListener("ended", end);
      changes.onerror = () => changes.readyState === EventSource.CLOSED && end(); // else it tries again by itself
    }
  }

  customElements.define("tp-live", Live);
})();
