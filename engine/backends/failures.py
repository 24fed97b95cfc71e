"""Turns a library's failure to load or run a model into an error in plain words."""

from tokenpace.engine.core.errors import InputError, ModelError, TokenpaceError, brief

OUT_OF_MEMORY = "out_of_memory"


class LoadFailed(ModelError):
    """The model could not be loaded on this device. It may run on another."""


class OutOfMemory(ModelError):
    """A step needed more of the device's memory than is free. The backend's state is as it was before the step."""

    code = OUT_OF_MEMORY

    def __init__(self, message: str = "The GPU ran out of memory.") -> None:
        super().__init__(f"{message} Shorten the prompt or the reply, unload another model, or lower the precision.")


def untrusted_code(name: str) -> InputError:
    text = f"{name} runs Python code of its own. Read it, then start Tokenpace trusting remote code."
    return InputError(text, "remote_code")


def explain_load_failure(name: str, error: Exception) -> TokenpaceError:
    text = str(error)
    if "trust_remote_code" in text:
        return untrusted_code(name)
    if "weights_only" in text:  # torch's own message advises turning the protection off
        return ModelError(
            f"{name} has a .bin file that is damaged or holds more than weights, and could run code. "
            "Use a copy in safetensors."
        )
    if isinstance(error, MemoryError) or "out of memory" in text.lower():
        return LoadFailed(
            f"There is too little memory to load {name}. Unload a model or lower the precision.", OUT_OF_MEMORY
        )
    return LoadFailed(f"{name} could not be loaded ({brief(error)}). Check its files, or try another device.")
