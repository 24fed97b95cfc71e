"""The page's address, `#tab/item`: which tab is open, and what is open in it."""

from urllib.parse import quote
from weakref import WeakKeyDictionary

import gradio as gr

from tokenpace.ui.web.widgets import markup

NEW_CHAT = "new:"
_ADDRESSES: WeakKeyDictionary[gr.Tab, gr.HTML] = WeakKeyDictionary()


def link(tab: str, item: str = "") -> str:
    return f"#{tab.lower()}/{quote(item, safe='')}" if item else f"#{tab.lower()}"


def chat_link(target: str) -> str:
    """Returns a link that opens a new chat on the target."""
    return link("Chat", NEW_CHAT + target)


def address_of(tab: gr.Tab) -> gr.HTML:
    """Returns the component that holds a tab's open item. A handler that sets its value changes the address.

    Its `opened` event comes when the tab is first shown, after its form was restored, and when a link or Back leads
    to another item. The event has `item`, and `reloaded`, which says that the restored form belongs to that item.
    Its `select` event comes with the first of these, for the tab that the page starts on and that nobody selects.
    """
    if tab not in _ADDRESSES:
        _ADDRESSES[tab] = gr.HTML(
            "",
            html_template="",
            js_on_load=markup.behaviour("Address", "mounted", "opened"),
            elem_id=f"tp-address-{str(tab.id).lower()}",
            elem_classes="tp-hidden",
            tab=str(tab.id).lower(),
        )
    return _ADDRESSES[tab]
