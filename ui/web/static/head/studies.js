// Another window may have gone on with a study while this one was not looked at. See widgets/studies.py.
for (const event of ["focus", "tp-online", "tp-address"]) {
  addEventListener(event, () => {
    for (const button of document.querySelectorAll("[data-action=look]")) {
      if (button.closest("[role=tabpanel]").offsetParent) button.click();
    }
  });
}
