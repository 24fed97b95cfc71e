// Keeps the chat scrolled to its end, unless the reader has scrolled up.
() => {
  const attach = () => {
    const log = document.getElementById("tp-log");
    if (!log) return requestAnimationFrame(attach);
    let following = true;
    let lastTop = 0;
    log.addEventListener("scroll", () => {
      const atEnd = log.scrollHeight - log.scrollTop - log.clientHeight < 40;
      following = atEnd || (following && log.scrollTop >= lastTop);
      lastTop = log.scrollTop;
    });
    const sizes = new ResizeObserver(() => {
      if (following && !log.querySelector("form, details[open]:focus-within")) log.scrollTop = log.scrollHeight;
    });
    for (const part of log.children) sizes.observe(part);
  };
  attach();
}
