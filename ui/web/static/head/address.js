// Follows one tab's open item in the address, from when the tab is first shown. See page_tab.py.

window.tokenpaceAddress = ({ element, trigger, props, watch }) => {
  const tab = props.tab;
  const key = `tokenpace-item-${tab}`;
  const isOpen = () => tokenpace.isOpen(tab);
  const named = () => tokenpace.namedItem(tab);
  let item = null;

  function keep(next) {
    item = next;
    tokenpace.keep(key, item);
    if (isOpen()) history.replaceState(null, "", `#${tab}${item && "/"}${encodeURIComponent(item)}`);
  }

  function open(next, reloaded) {
    keep(next);
    props.value = next;
    trigger("opened", { item: next, reloaded });
  }

  watch("value", () => item === null || keep(props.value ?? ""));
  addEventListener("tp-address", () => {
    if (item === null || !isOpen()) return;
    if (named() && named() !== item) open(named(), false);
    else keep(item);
  });
  element.addEventListener("tp-restored", () => {
    const next = tokenpace.startingItem(tab);
    open(next, next === tokenpace.kept(key));
    if (isOpen()) trigger("select");
  });
  tokenpace.ready.then(() => trigger("mounted"));
};
