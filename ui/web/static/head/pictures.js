// The pictures that wait beside a message box. See widgets/pictures.py.
window.tokenpacePictures = ({ element, props, watch }, limits) => {
  const row = element.closest(".row");
  const chooser = element.querySelector("input");
  const tray = element.querySelector(".tp-attached");
  const make = (tag, fields) => Object.assign(document.createElement(tag), fields);
  const urls = () => (Array.isArray(props.value) ? props.value : []);

  function draw(problem) {
    const shown = urls().map((url, index) => {
      const remove = make("button", { type: "button", ariaLabel: `Remove picture ${index + 1}` });
      remove.onclick = () => set(urls().toSpliced(index, 1));
      remove.append(make("img", { src: url, alt: "" }));
      return remove;
    });
    tray.replaceChildren(...shown, ...(problem ? [make("p", { className: "tp-error", role: "alert", textContent: problem })] : []));
  }

  function set(value) {
    props.value = value;
    draw();
  }

  const asUrl = (file) =>
    new Promise((onload, onerror) => Object.assign(new FileReader(), { onload, onerror }).readAsDataURL(file));

  async function add(files) {
    const bytes = urls().reduce((sum, url) => sum + url.length * 0.75, 0) + files.reduce((sum, file) => sum + file.size, 0);
    if (urls().length + files.length > limits.pictures) return draw(`A message can have ${limits.pictures} pictures.`);
    if (bytes > limits.bytes) return draw(`A message's pictures can have ${limits.bytes / 1e6} MB in all. Choose smaller ones.`);
    const read = await Promise.all(files.map(asUrl));
    set([...urls(), ...read.map(({ target }) => target.result)]);
  }

  function take(event, files) {
    if (!files.length) return;
    event.preventDefault();
    add([...files]);
  }

  element.querySelector(".tp-attach").onclick = () => chooser.click();
  chooser.onchange = (event) => (take(event, chooser.files), (chooser.value = ""));
  // Text copied from a document comes with a picture of itself.
  row.addEventListener("paste", (event) => event.clipboardData.getData("text") || take(event, event.clipboardData.files));
  row.addEventListener("dragover", (event) => event.dataTransfer.types.includes("Files") && event.preventDefault());
  row.addEventListener("drop", (event) => take(event, event.dataTransfer.files));
  watch("value", () => draw());
};
