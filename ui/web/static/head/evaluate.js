// The sheet with a cell's reply closes as a dialog does.
addEventListener("keydown", ({ key }) => {
  if (key === "Escape") document.querySelector(".tp-cell-sheet [data-action=close]")?.click();
});
