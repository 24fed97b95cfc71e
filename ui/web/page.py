"""The page: a heading and its tabs."""

import gradio as gr

from tokenpace.ui.web.batch_tab import BatchTab
from tokenpace.ui.web.chat_tab import ChatTab
from tokenpace.ui.web.compare_tab import CompareTab
from tokenpace.ui.web.history_tab import HistoryTab
from tokenpace.ui.web.models_tab import ModelsTab
from tokenpace.ui.web.quality_tab import QualityTab
from tokenpace.ui.web.site import Site

TABS = {
    "Chat": ChatTab,
    "Compare": CompareTab,
    "Quality": QualityTab,
    "Batch": BatchTab,
    "History": HistoryTab,
    "Models": ModelsTab,
}


def build_page(site: Site) -> gr.Blocks:
    with gr.Blocks(title="Tokenpace", analytics_enabled=False, delete_cache=(3600, 86400)) as page:
        gr.HTML('<header class="tp-header"><h1>Tokenpace</h1><p>Open models, timed on this machine</p></header>')
        for title, build in TABS.items():
            with gr.Tab(title) as tab:
                build(site, page, tab)
    # Gradio closes its event stream whenever nothing is pending, and a request queued at that moment can be left
    # without its answer. Only handlers that yield need the stream; the rest go as plain requests.
    for listener in page.fns.values():
        listener.queue = listener.types_generator
    # The engine has a queue of its own, which times the wait. Gradio's would hide it, and hold up Stop.
    return page.queue(default_concurrency_limit=None, api_open=False)
