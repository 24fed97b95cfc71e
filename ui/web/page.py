"""The page: a slim header and its tabs."""

import gradio as gr

from tokenpace.ui.web.gradio_compat import idling
from tokenpace.ui.web.recent import MAX_SESSIONS
from tokenpace.ui.web.site import Site
from tokenpace.ui.web.tabs.batch.tab import BatchTab
from tokenpace.ui.web.tabs.chat.tab import ChatTab
from tokenpace.ui.web.tabs.compare.tab import CompareTab
from tokenpace.ui.web.tabs.evaluate.tab import EvaluateTab
from tokenpace.ui.web.tabs.history.tab import HistoryTab
from tokenpace.ui.web.tabs.models.tab import ModelsTab
from tokenpace.ui.web.widgets import markup
from tokenpace.ui.web.widgets.address import address_of
from tokenpace.ui.web.widgets.kept_forms import keep_form
from tokenpace.ui.web.widgets.markup import QUIET
from tokenpace.ui.web.widgets.notices import Notices

TABS = {
    "Chat": ChatTab,
    "Compare": CompareTab,
    "Evaluate": EvaluateTab,
    "Batch": BatchTab,
    "History": HistoryTab,
    "Models": ModelsTab,
}
PRIVATE_TABS = ("Models",)


def build_page(site: Site) -> gr.Blocks:
    kept_files = (600, 3600) if site.public else (3600, 86400)  # how often to look, and the age, in seconds
    with gr.Blocks(title="Tokenpace", analytics_enabled=False, delete_cache=kept_files) as page:
        heading = f"<h1>{markup.script('icon.svg')}<span>Tokenpace</span></h1>"
        gr.HTML(heading, js_on_load="tokenpace.start()", apply_default_css=False, elem_id="tp-brand")
        notices = Notices(site, page)
        with gr.Tabs(overflow_behavior="wrap", elem_id="tp-tabs") as site.tab_bar:
            for title, build in TABS.items():
                if site.public and title in PRIVATE_TABS:
                    continue
                # Chat is drawn even when hidden, since a reply that no page shows is stopped.
                with gr.Tab(title, id=title, render_children=title == "Chat") as tab:
                    address_of(tab)
                    site.tabs[title] = build(site, page, tab)
                    keep_form(page, tab)
        site.tabs["Chat"].ended.then(notices.refresh, None, notices.outputs, **QUIET)
        page.load(None, js=idling.SCRIPT)
    if site.public:
        page.state_session_capacity = MAX_SESSIONS  # each holds a copy of the page's description
        page.max_threads = 40 + 2 * site.hosting.limits.queue_length  # a handler that waits for the engine holds one
    return page
