// Gradio's loading screen leaves its timer running at every frame. Nothing can reach it but by its number.
() => {
  const STEADY_FRAMES = 30;
  let last = 0;
  let steady = 0;
  let framesLeft = 3600;
  const look = () => {
    const own = requestAnimationFrame(look);
    steady = own - last === 2 ? steady + 1 : 0; // exactly one other request in this frame
    last = own;
    if (steady === STEADY_FRAMES) cancelAnimationFrame(own - 1);
    if (steady === STEADY_FRAMES || !--framesLeft) cancelAnimationFrame(own);
  };
  look();
}
