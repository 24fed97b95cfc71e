// Says so when the server or the login has gone. It asks only after a request has failed or the page is looked at
// again, so a page that works sends nothing extra.
(() => {
  const RETRY_MS = 2000;
  const WORDS = {
    server: "Tokenpace does not answer. What you typed is kept, and the page goes on when it is back.",
    login: "You are no longer logged in. What you typed is kept.",
  };
  const plainFetch = window.fetch.bind(window);
  let gone = null;
  let asking = false;
  let retry;

  function show(what) {
    if (what === gone) return;
    gone = what;
    document.getElementById("tp-connection")?.remove();
    document.documentElement.toggleAttribute("data-offline", Boolean(what));
    window.dispatchEvent(new Event(what ? "tp-offline" : "tp-online"));
    if (!what) return;
    const banner = Object.assign(document.createElement("div"), { id: "tp-connection", role: "alert" });
    banner.append(WORDS[what]);
    if (what === "login") {
      banner.append(Object.assign(document.createElement("button"), { textContent: "Log in", onclick: () => location.reload() }));
    }
    document.body.append(banner);
  }

  async function ask() {
    if (asking) return;
    asking = true;
    clearTimeout(retry);
    const options = { cache: "no-store", signal: AbortSignal.timeout(10000) };
    const answer = await plainFetch("tokenpace/status", options).catch(() => null);
    asking = false;
    if (answer?.ok && (await answer.json()).server !== String(window.gradio_config.app_id)) {
      // A restarted server knows nothing of this page. The forms come back with the reload.
      return location.reload();
    }
    show(answer?.status === 401 ? "login" : !answer || answer.status >= 500 ? "server" : null);
    if (gone) retry = setTimeout(ask, RETRY_MS);
  }

  window.fetch = async (...request) => {
    try {
      const answer = await plainFetch(...request);
      if (answer.status === 401 || answer.status > 500) ask();
      return answer;
    } catch (error) {
      ask();
      throw error;
    }
  };
  window.EventSource = class extends EventSource {
    constructor(...source) {
      super(...source);
      this.addEventListener("error", ask);
    }
  };
  document.addEventListener("visibilitychange", () => document.hidden || ask());
})();
