// The sampling form. Its value is the JSON of what was changed in it. See settings.py.
(() => {
  const CHANGED = "(changed)";
  const canonical = (typed) => JSON.stringify(Object.entries(typed).sort());

  window.tokenpaceSampling = ({ element, trigger, props, watch }) => {
    const select = element.querySelector("select");
    const boxes = [...element.querySelectorAll("[name]")];
    const read = () => JSON.parse(props.value || "{}");

    function write(typed) {
      props.value = JSON.stringify(typed);
      draw();
    }

    function set(box, value) {
      const { [box.name]: before, ...others } = read();
      const untouched = box.type === "checkbox" ? box.defaultChecked : "";
      write(value === untouched ? others : { ...others, [box.name]: value });
    }

    function inForce(name, typed) {
      const cutOff = ["top_k", "top_p", "min_p"].some((cut) => Number(typed[cut]) > 0);
      return props.defaults[name === "temperature" && cutOff ? "temperature_with_cut_off" : name];
    }

    function drawSlider(box, slider, typed) {
      const own = inForce(box.name, typed);
      box.placeholder = own ?? "model's";
      slider.value = typed[box.name] ?? own ?? slider.min;
      box.parentElement.dataset.state = box.name in typed ? "set" : own === undefined ? "unknown" : "own";
    }

    // The box names a preset only while the form holds exactly that preset.
    function drawPresets(typed) {
      const matching = props.presets.filter((preset) => canonical(preset.typed) === canonical(typed));
      const shown = matching.find(({ name }) => name === select.value) ?? matching[0];
      const names = [...props.presets.map(({ name }) => name), ...(shown ? [] : [CHANGED])];
      select.replaceChildren(...names.map((name) => new Option(name)));
      select.value = shown?.name ?? CHANGED;
      select.nextElementSibling.textContent = shown?.about ?? "A preset replaces every value below";
    }

    function draw() {
      // Gradio drops these from a component that is updated before it is first shown.
      if (!props.presets || !props.defaults) return trigger("select");
      const typed = read();
      for (const box of boxes) {
        const slider = box.parentElement.querySelector("[type=range]");
        if (box.type === "checkbox") box.checked = typed[box.name] ?? box.defaultChecked;
        else if (box.value !== (typed[box.name] ?? "")) box.value = typed[box.name] ?? "";
        if (slider) drawSlider(box, slider, typed);
      }
      const tucked = boxes.filter((box) => box.name in typed && box.closest("details")).map((box) => box.ariaLabel);
      element.querySelector("summary").dataset.set = tucked.join(", ");
      drawPresets(typed);
    }

    element.addEventListener("input", ({ target }) => {
      if (target === select) {
        write(props.presets.find(({ name }) => name === select.value)?.typed ?? read());
        for (const field of element.querySelectorAll("[data-problem]")) delete field.dataset.problem;
      } else {
        set(target.closest(".tp-field").querySelector("[name]"), target.type === "checkbox" ? target.checked : target.value);
      }
    });
    element.addEventListener("click", ({ target }) => {
      if (!target.matches("button")) return;
      delete target.parentElement.dataset.problem;
      set(target.parentElement.querySelector("[name]"), "");
    });
    watch(["value", "presets", "defaults"], draw);
    draw();
  };
})();
