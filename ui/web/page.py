"""The page: a heading and its tabs."""

import gradio as gr

from tokenpace.ui.web.advisor_tab import AdvisorTab
from tokenpace.ui.web.batch_tab import BatchTab
from tokenpace.ui.web.bench_tab import BenchTab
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
    "Benchmark": BenchTab,
    "Advisor": AdvisorTab,
    "History": HistoryTab,
    "Models": ModelsTab,
}


def build_page(site: Site) -> gr.Blocks:
    with gr.Blocks(title="Tokenpace", analytics_enabled=False, delete_cache=(3600, 86400)) as page:
        gr.HTML('<header class="tp-header"><h1>Tokenpace</h1><p>Open models, timed on this machine</p></header>')
        with gr.Tabs() as site.tab_bar:
            for title, build in TABS.items():
                with gr.Tab(title, id=title) as tab:
                    site.tabs[title] = build(site, page, tab)
    # Gradio closes its event stream whenever nothing is pending, and a request queued at that moment can be left
    # without its answer. Only handlers that yield need the stream; the rest go as plain requests.
    for listener in page.fns.values():
        listener.queue = listener.types_generator
    # The engine has a queue of its own, which times the wait. Gradio's would hide it, and hold up Stop.
    return page.queue(default_concurrency_limit=None, api_open=False)
