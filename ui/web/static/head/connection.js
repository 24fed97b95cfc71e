// Watches the server and the login. It asks when the page loads, after a request has failed, and when the page is
// looked at again, so a page that works sends nothing more.
(() => {
  const RETRY_MS = 2000;
  const USER = "tokenpace-user";
  const plainFetch = window.fetch.bind(window);
  const otherTabs = new BroadcastChannel("tokenpace-logout");
  let user = null;
  let server = null;
  let asking = false;
  let retry;

  function showOffline(offline) {
    if (offline === document.documentElement.hasAttribute("data-offline")) return;
    document.documentElement.toggleAttribute("data-offline", offline);
    window.dispatchEvent(new Event(offline ? "tp-offline" : "tp-online"));
    const textContent = "Tokenpace does not answer. What you typed is kept, and the page goes on when it is back.";
    if (offline) document.body.append(tokenpace.make("div", { id: "tp-connection", role: "alert", textContent }));
    else document.getElementById("tp-connection").remove();
  }

  function forget() {
    tokenpace.identified = false; // so that nothing on the screen is kept again
    try {
      sessionStorage.clear();
    } catch {}
  }

  function leave(address = location.href) {
    document.body.hidden = true;
    history.replaceState(null, "", address);
    location.reload();
  }

  function forgetAndLeave() {
    forget();
    leave(location.pathname);
  }

  // Drafts belong to whoever was logged in when they were typed, even in a tab that missed the Log out.
  function identify(name) {
    user = name;
    tokenpace.identified = true;
    if (tokenpace.kept(USER) !== name) forget();
    tokenpace.identified = true;
    tokenpace.keep(USER, name);
    dispatchEvent(new Event("tp-identified"));
  }

  async function ask() {
    if (asking) return;
    asking = true;
    clearTimeout(retry);
    const options = { cache: "no-store", signal: AbortSignal.timeout(10000) };
    const answer = await plainFetch("tokenpace/status", options).catch(() => null);
    const status = answer?.ok ? await answer.json().catch(() => null) : null;
    asking = false;
    // The login form takes the page's place. The drafts come back if the same person logs in.
    if (answer?.status === 401) return leave();
    if (status && user === null) identify(status.user);
    if (status && status.user !== user) return forgetAndLeave();
    // A restarted server knows nothing of this page. The forms come back with the reload.
    if (status && status.server !== (server ??= status.server)) return location.reload();
    showOffline(!answer || answer.status >= 500);
    if (!status) retry = setTimeout(ask, RETRY_MS);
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
  addEventListener("submit", async (event) => {
    if (event.target.getAttribute("action") !== "logout") return;
    event.preventDefault();
    const answer = await plainFetch("logout", { method: "POST", redirect: "manual" }).catch(() => null);
    forget();
    otherTabs.postMessage(null);
    if (answer?.type === "opaqueredirect") leave(location.pathname);
    else event.target.submit(); // the server's own page says why it failed
  });
  otherTabs.onmessage = forgetAndLeave;
  addEventListener("pageshow", ({ persisted }) => persisted && leave());
  document.addEventListener("visibilitychange", () => document.hidden || ask());
  ask();
})();
