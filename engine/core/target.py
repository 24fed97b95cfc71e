"""A target names what runs: MODEL[@DEVICE[/PRECISION]], MODEL@ENDPOINT or task:NAME."""

import re
import weakref
from collections.abc import Iterable
from dataclasses import dataclass
from urllib.parse import unquote

from tokenpace.engine.core.devices import DeviceTraits, precision_named, precision_names, registered, traits_of
from tokenpace.engine.core.errors import InputError
from tokenpace.engine.core.precision import Precision

AUTO = "auto"
TASK_PREFIX = "task:"
DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
_ENDPOINT = re.compile(r"[a-z][a-z0-9_-]{0,39}")
# These names look like local devices or precisions, so no remote endpoint may have one.
_HARDWARE = re.compile(r"auto|(cpu|gpu|npu|tpu|xpu|mps|rocm|fp|bf|int)\d*")
_URL = re.compile(r"(?:https?://)?(?:www\.)?(?:huggingface|hf)\.co/([^?#]*).*", re.IGNORECASE)
_VIEWS = ("tree", "blob", "resolve", "raw", "commit")
_OTHER_PAGES = ("", "datasets", "spaces", "collections", "papers", "docs", "blog", "models", "organizations")


class EndpointNames:
    """While this object lives, MODEL@NAME means the endpoint of that name, even if a device has the name too."""

    def __init__(self, names: Iterable[str]) -> None:
        _endpoint_names[self] = frozenset(names)

    def release(self) -> None:
        _endpoint_names.pop(self, None)


_endpoint_names: "weakref.WeakKeyDictionary[EndpointNames, frozenset[str]]" = weakref.WeakKeyDictionary()


def is_endpoint_name(name: str) -> bool:
    """Whether an endpoint may have this name."""
    if not _ENDPOINT.fullmatch(name) or _HARDWARE.fullmatch(name):
        return False
    return not any(re.fullmatch(backend.reserved_names, name) for backend in registered())


def unknown_device(device: str, advice: str = "") -> InputError:
    *names, last = (AUTO, *(name for backend in registered() for name in backend.device_names))
    return InputError(
        f"Unknown device {device!r}. Use {', '.join(names)} or {last}. {advice}"
        "If the model's folder has an @ in its path, end the target with @auto.",
        "unknown_device",
    )


@dataclass(frozen=True)
class Target:
    model: str
    device: str = AUTO
    precision: str = AUTO

    def __post_init__(self) -> None:
        if not self.model.strip() or not self.model.isprintable():
            raise InputError(f"Name a model on one line: a Hub id such as {DEFAULT_MODEL}, a preset or a folder.")
        if not self.remote:  # an endpoint has names of its own, such as Ollama's hf.co/OWNER/NAME
            object.__setattr__(self, "model", without_url(self.model))
        if self.task is not None and (self.device, self.precision) != (AUTO, AUTO):
            raise InputError(f"A task has its own device and precision. Name it as {self.model}, with no @.")
        traits = self.traits
        if self.device != AUTO and (not traits.backend or traits.name != self.device):
            if not is_endpoint_name(self.device):
                raise unknown_device(self.device)
            if self.precision != AUTO:
                raise unknown_device(self.device, "If it is a remote endpoint, leave out the precision. ")
        # A plug-in that failed to import has no precisions. Its error is reported when the target is placed.
        if self.precision != AUTO and (traits.precisions or self.device == AUTO) and not self.precision_record:
            names = [precision.name for precision in traits.precisions] or precision_names()
            recipes = ", or a recipe such as int4-sym" if traits.takes_recipes else ""
            raise InputError(f"Unknown precision {self.precision!r}. Use auto, {', '.join(names)}{recipes}.")

    @classmethod
    def parse(cls, text: str) -> "Target":
        return cls(*_split(text))

    @classmethod
    def parse_local(cls, text: str) -> "Target":
        """Parses a target, and refuses a remote one or a task."""
        target = cls.parse(text)
        if target.task is not None:
            raise InputError(f"{target} is a task, and this needs a model. Name the model that the task runs on.")
        if target.remote:
            raise unknown_device(
                target.device, "A remote endpoint will not do here: this needs the model's weights or logits. "
            )
        return target

    @classmethod
    def recorded(cls, text: str) -> "Target":
        """Parses a stored run's target without checking it, since its backend may no longer be installed."""
        target = object.__new__(cls)
        vars(target).update(zip(("model", "device", "precision"), _split(text), strict=True))
        return target

    @property
    def remote(self) -> bool:
        """Whether the device names an endpoint. Only an Engine knows whether that endpoint exists."""
        if self.device == AUTO or self.precision != AUTO:
            return False
        return not self.traits.backend or any(self.device in names for names in _endpoint_names.copy().values())

    @property
    def task(self) -> str | None:
        """The NAME of `task:NAME`, which may be a folder, or `None` if the target is a model."""
        return self.model.removeprefix(TASK_PREFIX) if self.model.startswith(TASK_PREFIX) and not self.remote else None

    @property
    def device_kind(self) -> str:
        return self.device.partition(":")[0]

    @property
    def traits(self) -> DeviceTraits:
        return DeviceTraits(AUTO, AUTO) if self.device == AUTO else traits_of(self.device)

    @property
    def precision_record(self) -> Precision | None:
        """The precision's properties, or `None` for `auto`."""
        if self.precision == AUTO:
            return None
        return precision_named(self.precision) if self.device == AUTO else self.traits.precision(self.precision)

    @property
    def fidelity(self) -> tuple[float, int]:
        """A sort key, greater for a higher precision. `auto` counts as its device's default, or else as the lowest."""
        precision = self.precision_record
        if precision is None and self.device != AUTO:
            precision = self.traits.precision(self.traits.preferred[0])
        return precision.fidelity if precision else (0, 0)

    def __str__(self) -> str:
        if self.task is not None and "@" not in self.model:
            return self.model
        return f"{self.model}@{self.device}" + ("" if self.remote else f"/{self.precision}")


def _split(text: str) -> tuple[str, str, str]:
    model, at, placement = text.rpartition("@")
    if not at:
        return text.strip(), AUTO, AUTO
    device, slash, precision = placement.partition("/")
    kind, colon, unit = device.strip().partition(":")
    device = f"{kind.lower()}{colon}{unit.upper()}"
    device = device if device == AUTO else traits_of(device).name
    return model.strip(), device, precision.strip().lower() if slash else AUTO


def covers_placement(wanted: Target, actual: Target) -> bool:
    """Whether `actual` has the device and precision of `wanted`, where `auto` matches any."""
    return wanted.device in (AUTO, actual.device, actual.device_kind) and wanted.precision in (AUTO, actual.precision)


def without_url(name: str) -> str:
    """Turns the address of a model's page on the Hub into OWNER/NAME[/FOLDER or GGUF]. Other names are unchanged."""
    if not (match := _URL.fullmatch(name)):
        return name
    steps = unquote(match[1]).strip("/").split("/")
    if steps[0] in _OTHER_PAGES or not "".join(steps).isprintable():
        raise InputError(f"{name[:200]} is not a model's page. Paste the address of one, or its id: OWNER/NAME.")
    length = 1 if steps[1:2] and steps[1] in _VIEWS else 2  # the oldest models have no owner
    repository, rest = "/".join(steps[:length]).removesuffix(".git"), steps[length:]
    if len(rest) < 2 or rest[0] not in _VIEWS:
        return repository
    view, revision, *path = rest
    if revision != "main":
        raise InputError(
            f"Tokenpace fetches a model's main branch, and this address names {revision!r}. Name {repository}, "
            "or fetch that revision with `hf download --revision` and name its folder."
        )
    is_part = len(path) == 1 and (view == "tree" or path[0].endswith(".gguf"))
    return f"{repository}/{path[0]}" if is_part else repository
