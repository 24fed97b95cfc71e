// Gradio's loading screens leave their timers running at every frame. Nothing can reach them but by their numbers.
() => {
  const STEADY_FRAMES = 60;
  let last = 0;
  let others = 0;
  let steady = 0;
  let framesLeft = 3600;
  const look = () => {
    const own = requestAnimationFrame(look);
    steady = own - last - 1 === others ? steady + 1 : 0; // as many other requests as in the frame before
    others = own - last - 1;
    last = own;
    if (steady === STEADY_FRAMES) for (let id = own - others; id < own; id++) cancelAnimationFrame(id);
    if (steady === STEADY_FRAMES || !--framesLeft) cancelAnimationFrame(own);
  };
  look();
}
