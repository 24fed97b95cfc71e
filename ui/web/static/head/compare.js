// Brings the turn that has just begun into view, with room below it for the replies.
window.tokenpaceRevealTurn = () =>
  setTimeout(() => {
    const top = document.getElementById("tp-writing").getBoundingClientRect().top;
    if (top < 0 || top > innerHeight / 2) scrollBy(0, top - innerHeight / 4);
  }, 300);
