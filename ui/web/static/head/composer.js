// The message box: its attached files, its context meter and its keys. See widgets/composer.py.
window.tokenpaceComposer = async ({ element, trigger, props, watch }) => {
  const KEPT_CHARACTERS = 1_500_000; // more would leave the browser's storage no room for the forms
  const RECOUNT_CHARACTERS = 100;
  const { make } = tokenpace;
  const { limits } = props;
  const row = element.closest(".tp-composer");
  const tab = row.closest("[role=tabpanel]");
  const chooser = element.querySelector("input");
  const key = `tokenpace-attached-${props.label}`;
  const box = () => row.querySelector("textarea");
  const withId = (entry) => ({ ...entry, id: Math.random().toString(36).slice(2) });
  const reading = new Set();
  let entries = [];
  let problems = [];
  let countedLength = 0;
  let lastCommand, counting;

  function draw() {
    let pictures = 0;
    const chips = entries.map((entry) => {
      const remove = () => set(entries.filter(({ id }) => id !== entry.id));
      const chip = tokenpace.chip(entry.file?.name ?? `picture ${++pictures}`, entry.url, remove);
      const { label = "Counting…", fits } = props.sizes?.files[entry.id] ?? (props.sizes?.failed ? { label: "" } : {});
      if (entry.file) chip.firstChild.append(make("small", { textContent: label }));
      chip.toggleAttribute("data-too-long", fits === false);
      return chip;
    });
    const line = (className, textContent) => make("p", { className, textContent, role: "alert" });
    element.querySelector(".tp-tray").replaceChildren(
      ...chips,
      ...[...reading].map((file) => make("span", { className: "tp-file", textContent: `Reading ${file.name}…` })),
      ...entries.flatMap(({ warning }) => (warning ? line("tp-warning", warning) : [])),
      ...problems.map((problem) => line("tp-error", problem)),
    );
    element.querySelector(".tp-meter").innerHTML = props.sizes?.meter ?? "";
  }

  function set(value) {
    props.value = entries = value;
    tokenpace.keep(key, JSON.stringify(value).length < KEPT_CHARACTERS ? value : null);
    draw();
    recount();
  }

  function recount(delay = 100) {
    clearTimeout(counting);
    counting = setTimeout(() => {
      if (!row.offsetParent) return;
      countedLength = box().value.length;
      trigger("count", { waiting: entries.map(({ id, file }) => ({ id, file })) }); // a picture's data is not needed
    }, delay);
  }

  async function readPicture(file) {
    const urls = entries.flatMap(({ url }) => url ?? []);
    if (urls.length >= limits.pictures) throw Error(`A message can have ${limits.pictures} pictures.`);
    if (urls.join("").length * 0.75 + file.size > limits.pictureBytes) {
      throw Error(`A message's pictures can have ${limits.pictureBytes / 1e6} MB in all. Choose smaller ones.`);
    }
    const { target } = await new Promise((onload, onerror) => Object.assign(new FileReader(), { onload, onerror }).readAsDataURL(file));
    return { url: target.result };
  }

  async function readText(file) {
    if (entries.filter(({ file }) => file).length >= limits.files) throw Error(`A message can have ${limits.files} files.`);
    if (file.size > limits.fileBytes) throw Error(`${file.name} is larger than the limit of ${limits.fileBytes / 1e6} MB for a file.`);
    const address = `tokenpace/read-file?name=${encodeURIComponent(file.name)}`;
    const answer = await fetch(address, { method: "POST", body: file }).then((answer) => answer.json(), () => ({}));
    if (!answer.file) throw Error(answer.error);
    return answer;
  }

  async function take(event, list) {
    const files = [...list];
    if (!files.length) return;
    event.preventDefault();
    problems = [];
    for (const file of files) reading.add(file);
    for (const file of files) {
      draw();
      try {
        const entry = await (/^image\/(?!svg)/.test(file.type) ? readPicture(file) : readText(file));
        set([...entries, withId(entry)]);
      } catch ({ message }) {
        problems.push(message || `${file.name} could not be read.`);
      }
      reading.delete(file);
    }
    draw();
    tokenpace.focusMessage();
  }

  function type(text) {
    box().value = text;
    box().dispatchEvent(new Event("input", { bubbles: true }));
  }

  // The server says what it took or gives back, and never sets the box, which may have been typed in since.
  function obey() {
    const { id, taken, ids, back, entries: returned } = props.command ?? {};
    if (!id || id === lastCommand) return;
    lastCommand = id;
    problems = [];
    const typed = box().value;
    if (taken && typed.startsWith(taken)) type(typed.slice(taken.length));
    if (back && back !== typed) type(typed ? `${back}\n${typed}` : back);
    set(returned ? [...returned.map(withId), ...entries] : entries.filter(({ id }) => !ids.includes(id)));
  }

  // A message must not leave without a file that is still being read.
  function holdBack(event) {
    const sends = event.type === "click" ? event.target.matches(".primary") : event.key === "Enter" && event.target === box();
    if (!sends || !reading.size) return;
    event.stopPropagation();
    event.preventDefault();
  }

  for (const name of ["click", "keypress", "keydown"]) row.addEventListener(name, holdBack, true);
  row.addEventListener("click", ({ target }) => target.matches(".primary, .stop") && tokenpace.focusMessage());
  row.addEventListener("input", () => Math.abs(box().value.length - countedLength) > RECOUNT_CHARACTERS && recount(600));
  addEventListener("keydown", ({ key, isComposing, target }) => {
    const closesSomething = document.querySelector(":popover-open, dialog[open]") || target.closest("form, [role=listbox], [role=combobox]");
    if (key === "Escape" && !isComposing && !closesSomething && row.offsetParent) row.querySelector(".stop")?.click();
  });
  addEventListener("tp-recount", () => recount());
  element.querySelector(".tp-attach").onclick = () => chooser.click();
  chooser.onchange = (event) => (take(event, chooser.files), (chooser.value = ""));
  // Text that is copied from a document comes with a picture of itself. A copied file can come with its name.
  row.addEventListener("paste", (event) => {
    const { files, types } = event.clipboardData;
    take(event, [...files].filter((file) => !(file.type.startsWith("image/") && types.includes("text/plain"))));
  });
  tab.addEventListener("dragover", (event) => event.dataTransfer.types.includes("Files") && event.preventDefault());
  tab.addEventListener("drop", (event) => take(event, event.dataTransfer.files));
  watch("command", obey);
  watch("sizes", draw);
  watch("value", () => (props.value = entries)); // Gradio resets the value a frame after it first draws the box
  await tokenpace.ready;
  if (tokenpace.kept(key)?.length) set(tokenpace.kept(key));
};
