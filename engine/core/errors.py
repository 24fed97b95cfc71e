"""Errors whose message is fit to show: each names the cause and the way out."""

NOT_STORED = "This run was not stored."
"""How a warning begins whose rest is a StorageError, and so for the operator alone."""


class TokenpaceError(Exception):
    """The base of every error that Tokenpace raises on purpose."""


class InputError(TokenpaceError, ValueError):
    """The request is wrong, and will fail again until it is changed."""

    problems: tuple[tuple[str, str], ...] = ()
    """Where it is known which fields are wrong: each one's dotted path, and what is wrong with it."""


class ContextLengthError(InputError):
    """The prompt leaves no room for its reply in the model's context."""


class ModelError(TokenpaceError):
    """The request is fine, but the model could not be fetched, converted or run here."""


class NotInstalled(ModelError):
    """The target needs an optional backend, which one step installs."""

    def __init__(self, backend: str, label: str = "") -> None:
        super().__init__(f"{label or backend} is not installed yet. Run `tokenpace install {backend}`, once.")
        self.backend = backend


class StorageError(TokenpaceError):
    """The data folder or the database could not be read or written."""


class Cancelled(TokenpaceError):
    """The work was cancelled before it had a result."""

    def __init__(self, message: str = "Cancelled.") -> None:
        super().__init__(message)


def brief(error: BaseException, limit: int = 400) -> str:
    """A library's error on one line, to quote inside a message of our own."""
    text = " ".join(str(error).split())
    if isinstance(error, TokenpaceError):
        return text
    if len(text) > limit:
        text = text[:limit] + "…"
    return f"{type(error).__name__}: {text}" if text else type(error).__name__
