"""Renders the Models tab's tables and cards."""

from collections.abc import Collection, Iterable, Mapping, Sequence

import htpy as h
from markupsafe import Markup

from tokenpace.engine.core.appearance import Palette, placement_name, short_name
from tokenpace.engine.core.machine import process_memory
from tokenpace.engine.core.target import Target
from tokenpace.engine.core.units import UNKNOWN, format_size
from tokenpace.engine.models.inventory import StoredModel
from tokenpace.engine.models.placement import Option
from tokenpace.engine.serving.manager import ModelCheck
from tokenpace.engine.serving.pool import Resident
from tokenpace.engine.serving.remote.endpoints import FoundServer
from tokenpace.engine.studies.advice.guide import ExpectedSpeed, Outlook
from tokenpace.ui.report.draw import rows_html
from tokenpace.ui.web.widgets import markup
from tokenpace.ui.web.widgets.markup import join
from tokenpace.ui.web.widgets.page_tab import chat_link, link
from tokenpace.ui.wording import common as wording
from tokenpace.ui.wording.problems import in_page_words

_BASES = {
    "own runs": "A measured speed is the median of your recent replies.",
    "other runs": "Estimates are scaled from your replies with another model, by size.",
    "bandwidth": "Estimates come from the speed of this machine's memory, and get better once you have chatted.",
    "cores": "The machine was busy, so estimates come from its number of cores alone.",
}


def outlooks(title: str, found: Sequence[Outlook], stored: Collection[str], loaded: Mapping[str, Target]) -> str:
    """Lists models with whether they fit and how fast they would be. `stored` names those that are on disk."""
    rows = []
    for each in found:
        name = markup.link(each.model.rpartition("/")[2], link("Models", each.model))
        download = "on disk" if each.model in stored else f"{format_size(each.download_bytes)} to download"
        option = each.option
        button = join()
        if each.model in loaded:
            download, button = "loaded", chat_button(loaded[each.model])
        elif option is not None and not option.problem:
            button = markup.button("Load" if each.model in stored else "Get", "load", name=each.model)
        rows.append(
            [
                _two_lines(name, f"{each.model.partition('/')[0]} · {each.about}"),
                _two_lines(_parameters(each.parameters), download if each.parameters else ""),
                _fit(option),
                _speed(each.speed),
                button,
            ]
        )
    table = rows_html(("Model", "Size", "Fits here", "Speed", ""), rows, "tp-models")
    key = "Get downloads a model, converts it and loads it. A name leads to every way of running it. "
    return markup.card(table + markup.note(key + _speed_key(each.speed for each in found)), title)


def details(check: ModelCheck, speeds: Mapping[Target, ExpectedSpeed], loaded: Collection[Target]) -> str:
    rows, missing = [], {}
    for option in check.options:
        target = option.target
        if option.unavailable:
            name = placement_name(target.device, target.precision if option.budget_bytes and not option.install else "")
            missing[name] = f"{name}: {option.unavailable}"
            continue
        state = "loaded" if target in loaded else "on disk" if target in check.stored else ""
        buttons = [chat_button(target)] if state == "loaded" else []
        if state != "loaded" and not option.problem:
            buttons.append(markup.button("Load", "load", name=target))
            buttons += [] if state else [markup.button("Store only", "store", name=target)]
        name = _two_lines(placement_name(target.device, target.precision), state)
        rows.append([name, _fit(option, named=False), _speed(speeds.get(target)), Markup(" ").join(buttons)])
    return markup.card(
        markup.note(wording.check_summary(check))
        + rows_html(("Runtime and precision", "Fits here", "Speed", ""), rows, "tp-models")
        + markup.note(_speed_key(speeds.values()))
        + markup.folded("What is unavailable, and why", list(missing.values()))
        + markup.button("Close", "close"),
        short_name(str(Target(check.model))),
    )


def inventory(residents: Sequence[Resident], stored: Sequence[StoredModel], budget: int, palette: Palette) -> str:
    memory = (
        f"Tokenpace is using {format_size(process_memory())}. Loaded models share {format_size(budget)}; "
        "the one used longest ago makes room for a new one."
    )
    loaded = join(_resident(resident, palette) for resident in residents)
    loaded = loaded or markup.note("Nothing is loaded. A model loads when it is first used.")
    on_disk = join(map(_stored, stored)) or markup.note("Nothing is stored. Get a model, or send a message in Chat.")
    return markup.card(loaded + markup.note(memory), "Loaded") + markup.card(on_disk, "On disk")


def additions(installable: Mapping[str, str], elsewhere: Sequence[str]) -> str:
    """Lists the runtimes that can be installed, and the models that other programs have stored."""
    runtimes = join(
        markup.note(in_page_words(about)) + markup.button(f"Install {placement_name(name)}", "install", name=name)
        for name, about in installable.items()
    )
    models = join(_item(markup.link(short_name(name), link("Models", name)), [], []) for name in elsewhere)
    cards = {"Stored by other programs": models, "More runtimes": runtimes}
    return join(markup.card(html, title) for title, html in cards.items() if html)


def servers(found: Sequence[FoundServer] | None) -> str:
    """Lists the models of other programs' servers. `found` is None until they have been looked for."""
    html = markup.note("Neither answers on this machine. Start its server, and look again.") if found == [] else join()
    for server in found or ():
        html += "" if server.targets else markup.note(f"{server.program} answers, but has no models.")
        for target in server.targets:
            html += _item(short_name(target), [server.program], [chat_button(target)])
    return markup.card(html + markup.button("Look for Ollama and LM Studio", "servers"), "Other servers")


def chat_button(target: Target | str, label: str = "Chat") -> Markup:
    return markup.link_button(label, chat_link(target))


def _resident(resident: Resident, palette: Palette) -> str:
    measured, estimated = resident.measured_bytes, resident.memory_bytes
    memory = f"{format_size(measured)} of memory" if measured else f"about {format_size(estimated)}"
    buttons = [chat_button(resident.target), markup.button("Unload", "unload", name=resident.target)]
    return _item(markup.target(resident.target, palette), [memory, resident.runtime], buttons)


def _stored(stored: StoredModel) -> str:
    _, kind, size, cache, revision = wording.stored_row(stored)
    name = short_name(stored.name)
    shared = " Other programs share this download." if stored.kind == "download" else ""
    remove = markup.button("Remove", "remove", folder=stored.folder, confirm=f"Remove {name} from disk?{shared}")
    facts = [size, kind, cache and f"{cache} of compiled code", f"revision {revision}"]
    return _item(markup.link(name, link("Models", stored.model)), facts, [remove])


def _item(name: str, facts: Iterable[str], buttons: Iterable[Markup]) -> Markup:
    about = _two_lines(name, " · ".join(filter(None, facts)))
    return join(h.div(".tp-model-item")[about, h.span[Markup(" ").join(buttons)]])


def _two_lines(first: str, second: str) -> Markup:
    return join(h.div(".tp-two-lines")[h.b[first], h.small[second]])


def _parameters(number: int | None) -> str:
    if number is None:
        return "unknown"
    return f"{number / 1e9:.1f}B parameters" if number >= 1e9 else f"{number / 1e6:.3g}M parameters"


def _fit(option: Option | None, named: bool = True) -> Markup:
    if option is None:
        return _two_lines("No", "no runtime here can run it")
    if option.fits is None:
        return _two_lines("Unknown", "open it to find out" if named else "")
    if not option.fits:
        return _two_lines("No", f"needs {format_size(option.memory_bytes)} of {format_size(option.budget_bytes)}")
    way = f", as {placement_name(option.target.device, option.target.precision)}" if named else ""
    return _two_lines("Yes", f"about {format_size(option.process_bytes or option.memory_bytes)}{way}")


def _speed(speed: ExpectedSpeed | None) -> str:
    if speed is None:
        return UNKNOWN
    if speed.measured:
        return _two_lines(f"{speed.low:,.1f} tokens/s", "measured")
    low, high = (f"{float(f'{rate:.2g}'):,g}" for rate in (speed.low, speed.high))
    return _two_lines(f"{low} to {high} tokens/s", "estimate")


def _speed_key(speeds: Iterable[ExpectedSpeed | None]) -> str:
    used = {speed.basis for speed in speeds if speed}
    sentences = [sentence for basis, sentence in _BASES.items() if basis in used]
    return " ".join([*sentences, "People read about 5 tokens a second."]) if used else ""
