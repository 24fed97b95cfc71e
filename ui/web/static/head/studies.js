// Another window may have gone on with a study while this one was not looked at. See widgets/studies.py.
for (const event of ["focus", "tp-online", "tp-address"]) {
  addEventListener(event, () => {
    for (const button of document.querySelectorAll("[data-action=look]")) {
      if (button.closest("[role=tabpanel]").offsetParent) button.click();
    }
  });
}

// On a phone, the form of a study that has a result is folded behind a button. See widgets.studies.py.
addEventListener("click", ({ target }) => {
  const button = target.closest?.(".tp-run button");
  const form = button?.closest(".tp-form");
  if (form) form.toggleAttribute("data-unfolded", button.matches(".tp-unfold-form") && !("unfolded" in form.dataset));
});
