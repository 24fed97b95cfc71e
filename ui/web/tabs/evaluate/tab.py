"""The Evaluate tab, and its parts."""

from typing import Any

import gradio as gr

from tokenpace.ui.web.site import Site
from tokenpace.ui.web.tabs.evaluate.advisor import AdvisorTab
from tokenpace.ui.web.tabs.evaluate.bench import BenchTab
from tokenpace.ui.web.tabs.evaluate.quality import QualityTab


class EvaluateTab:
    def __init__(self, site: Site, page: gr.Blocks, tab: gr.Tab) -> None:
        parts: dict[str, Any] = {"Benchmark": BenchTab, "Quality": QualityTab, "Advisor": AdvisorTab}
        if site.public:
            del parts["Advisor"]
            if sum(not target.remote for target in site.targets) < 2:  # there would be no reference
                del parts["Quality"]
        with gr.Tabs(overflow_behavior="wrap"):
            for place, (title, build) in enumerate(parts.items()):
                with gr.Tab(title, id=title) as part:
                    build(site, page, part if place else tab)
