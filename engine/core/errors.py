"""Errors whose message is fit to show: each names the cause and the way out."""

from tokenpace.engine.core.notices import Notice


class TokenpaceError(Exception):
    """The base of every error that Tokenpace raises on purpose. Code decides by `code` and `field`, never by text."""

    code = "error"
    field: str | None = None
    """The request's field that is at fault, as a dotted path such as `settings.max_tokens`."""

    def __init__(self, message: str, code: str | None = None, *, field: str | None = None) -> None:
        super().__init__(message)
        self.code, self.field = code or self.code, field or self.field

    @property
    def notice(self) -> Notice:
        """The error as a serious notice, for a result that is reported in spite of it."""
        return Notice(str(self), self.code, field=self.field, severity="serious")


class InputError(TokenpaceError, ValueError):
    """The request is wrong, and will fail again until it is changed."""

    code = "invalid_input"
    problems: tuple[tuple[str, str], ...] = ()
    """The fields that are wrong, if known: each one's dotted path, and what is wrong with it."""


class ContextLengthError(InputError):
    """The prompt leaves no room for its reply in the model's context."""

    code = "context_length_exceeded"


class ModelError(TokenpaceError):
    """The request is fine, but the model could not be fetched, converted or run here."""

    code = "model_failed"


class NotInstalled(ModelError):
    """The target needs an optional backend, which one step installs."""

    code = "not_installed"

    def __init__(self, backend: str, label: str = "") -> None:
        super().__init__(f"{label or backend} is not installed yet. Run `tokenpace install {backend}`, once.")
        self.backend = backend


class StorageError(TokenpaceError):
    """The data folder or the database could not be read or written."""

    code = "storage_failed"


class Incomplete(TokenpaceError):
    """Part of a study failed. The study's result says which part, and the study can be resumed."""

    code = "incomplete"


class Cancelled(TokenpaceError):
    """The work was cancelled before it had a result."""

    code = "cancelled"

    def __init__(self, message: str = "Cancelled.") -> None:
        super().__init__(message)


def brief(error: BaseException, limit: int = 400) -> str:
    """Puts a library's error on one line, to quote inside a message of our own."""
    text = " ".join(str(error).split())
    if isinstance(error, TokenpaceError):
        return text
    if len(text) > limit:
        text = text[:limit] + "…"
    return f"{type(error).__name__}: {text}" if text else type(error).__name__
