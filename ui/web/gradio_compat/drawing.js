// Gradio makes its list of listeners reactive, and then searches all of it for each component, several times over.
// The list never changes, and Svelte leaves alone an object that is not a plain one.
for (const listener of window.gradio_config.dependencies) Object.setPrototypeOf(listener, Object.create(Object.prototype));
