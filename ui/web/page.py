"""The page: its theme, its header and notices, its tabs, and the routes that it adds to the server."""

from typing import Any

import gradio as gr
import htpy as h
from fastapi import FastAPI, Request
from markupsafe import Markup

from tokenpace.engine.core.units import count, format_size
from tokenpace.engine.hosting.limits import Limits
from tokenpace.ui.report.draw import STYLESHEET
from tokenpace.ui.web.downloads import add_download_routes
from tokenpace.ui.web.gradio_compat import building
from tokenpace.ui.web.gradio_compat.routes import upload_folder
from tokenpace.ui.web.site import MAX_SESSIONS, Site
from tokenpace.ui.web.tabs.batch import BatchTab
from tokenpace.ui.web.tabs.chat.tab import ChatTab
from tokenpace.ui.web.tabs.compare.tab import CompareTab
from tokenpace.ui.web.tabs.evaluate.tab import EvaluateTab
from tokenpace.ui.web.tabs.history.tab import HistoryTab
from tokenpace.ui.web.tabs.models.tab import ModelsTab
from tokenpace.ui.web.widgets import markup
from tokenpace.ui.web.widgets.calls import Call, on
from tokenpace.ui.web.widgets.composer import add_file_route
from tokenpace.ui.web.widgets.page_tab import PageTab

TABS = {
    "Chat": ChatTab,
    "Compare": CompareTab,
    "Evaluate": EvaluateTab,
    "Batch": BatchTab,
    "History": HistoryTab,
    "Models": ModelsTab,
}
PRIVATE_TABS = ("Models",)
NOTICES_EVERY_S = 4
_TEMPORARY = "This server's disk is temporary: chats and history are lost when it restarts."
# Gradio's default fonts come from Google, which would break offline use and tell it of each visit.
_THEME = gr.themes.Default(
    primary_hue="teal",
    neutral_hue="slate",
    radius_size="md",
    font=["system-ui", "sans-serif"],
    font_mono=["ui-monospace", "Menlo", "Consolas", "monospace"],
).set(
    background_fill_primary_dark="#0f141c",
    body_background_fill_dark="#0f141c",
    block_background_fill_dark="#151c27",
    input_background_fill_dark="#0f141c",
    block_info_text_color="*neutral_500",
    block_info_text_color_dark="*neutral_400",
    block_title_text_color="*body_text_color",
    block_title_text_color_dark="*body_text_color",
    block_title_text_weight="550",
    block_radius="10px",
    input_radius="8px",
    input_shadow="none",
    checkbox_border_color="*neutral_400",
    checkbox_border_color_dark="*neutral_400",
    color_accent="*primary_600",
    button_border_width="1px",
    button_large_radius="8px",
    button_medium_radius="8px",
    button_large_text_size="*text_md",
    button_primary_background_fill="*primary_700",
    button_primary_background_fill_dark="*primary_700",
    button_primary_border_color="*primary_700",
    button_primary_border_color_dark="*primary_700",
    button_secondary_background_fill="*background_fill_primary",
    button_secondary_background_fill_dark="*block_background_fill",
    button_secondary_background_fill_hover="*neutral_100",
    button_secondary_border_color="*neutral_300",
    button_secondary_border_color_dark="*neutral_700",
    layout_gap="12px",
)


def mount_page(app: FastAPI, site: Site) -> gr.Blocks:
    """Adds the page and its own routes to the app."""

    @app.get("/tokenpace/status")
    async def status(request: Request) -> dict[str, str]:
        """Tells static/head/connection.js whether the server has restarted, or another person has logged in."""
        return {"server": str(page.app_id), "user": request.state.caller.name or ""}

    site.live.add_route(app)
    add_download_routes(app, site)
    add_file_route(app, site)
    # Gradio's folders can lie inside the data folder. The gate still serves nothing but what is in its cache.
    holds_downloads = any(folder.resolve().is_relative_to(site.home) for folder in (site.scratch, upload_folder()))
    page = building.mount(
        app,
        lambda: _build_page(site),
        scripts=sorted(markup.STATIC.glob("head/*.js")),
        theme=_THEME,
        css_paths=[STYLESHEET, *sorted(markup.STATIC.glob("*.css"))],
        favicon_path=str(markup.STATIC / "icon.svg"),
        footer_links=[],
        max_file_size=site.hosting.limits.upload_bytes if site.public else None,
        blocked_paths=[] if holds_downloads else [str(site.home)],
        show_error=not site.public,
        enable_monitoring=False,
        mcp_server=False,
        ssr_mode=False,
        run_history=False,
    )
    return page


def _build_page(site: Site) -> gr.Blocks:
    kept_files = (600, 3600) if site.public else (3600, 86400)  # seconds between clean-ups, and the age limit
    with gr.Blocks(title="Tokenpace", analytics_enabled=False, delete_cache=kept_files) as page:
        icon = Markup((markup.STATIC / "icon.svg").read_text(encoding="utf-8"))
        markup.widget("Shell", [], h.h1[icon, h.span["Tokenpace"]], elem_id="tp-brand")
        if site.public or site.hosting.users:
            on(site, page.load, _terms, outputs=[markup.panel(elem_id="tp-terms")])
        notices = [markup.panel(elem_id="tp-notices"), timer := gr.Timer(NOTICES_EVERY_S, active=False)]
        tabs: dict[str, Any] = {}
        with gr.Tabs(overflow_behavior="wrap", elem_id="tp-tabs"):
            for title, build in TABS.items():
                if site.public and title in PRIVATE_TABS:
                    continue
                # Chat is drawn even when hidden, since a reply that no page shows is stopped.
                with gr.Tab(title, id=title, render_children=title == "Chat") as block:
                    tab = PageTab(page, block)
                    tabs[title] = build(site, tab)
                    tab.keep_form()
        for events in ([page.load, timer.tick], tabs["Chat"].ended.then):
            on(site, events, _notices, outputs=notices)
    if site.public:
        page.state_session_capacity = MAX_SESSIONS  # each session holds a copy of the page's config
        page.max_threads = 40 + 2 * site.hosting.limits.queue_length  # a handler blocks a thread while it waits
    return page


def _notices(call: Call) -> tuple[str, gr.Timer]:
    """Says what is wrong with the storage and which models are not ready. The timer ticks while one is prepared."""
    storage, waiting = call.site.storage, [offer for offer in call.site.served.named if not offer.ready]
    html = markup.join(
        markup.warnings([storage.notice, *(offer.state for offer in waiting if offer.failed)]),
        (markup.waiting(offer.state) for offer in waiting if not offer.failed),
        storage.temporary and markup.note(_TEMPORARY),
    )
    return html, gr.Timer(active=any(not offer.failed for offer in waiting))


def _terms(call: Call) -> str:
    """Tells a visitor who can see their work and what the limits are, and offers a user to log out."""
    name = call.caller.name
    keeper = "your login" if name else "this browser, through a cookie"
    privacy = (
        f"Your chats and prompts belong to {keeper}. Other visitors see your timings, but no text. "
        "The server's operator can read everything."
    )
    lines = [privacy, *_limit_lines(call.site.hosting.limits)] if call.site.public else []
    leave = h.form(method="post", action="logout")[name, " ", h.button(".tp-action")["Log out"]]
    return markup.join(markup.folded("A shared server: privacy and limits", lines), name and leave)


def _limit_lines(limits: Limits) -> list[str]:
    return [
        f"A prompt has at most {limits.prompt_characters:,} characters, with its earlier turns, "
        f"and a reply {limits.reply_tokens:,} tokens.",
        f"You can make {limits.requests_per_minute:,} requests a minute, and {limits.requests_at_once:,} at once. "
        f"The queue holds {limits.queue_length:,}.",
        f"A batch has at most {limits.batch_replies:,} replies, and it or a benchmark {limits.bench_tokens:,} tokens.",
        f"An evaluation has at most {limits.evaluation_replies:,} replies.",
        f"You can run {count(limits.measurements_each, 'measurement')} at a time, "
        f"and the server keeps the last {limits.kept_studies:,} results of all its visitors.",
        f"A file has at most {format_size(limits.upload_bytes)}, and a JSON schema {limits.schema_depth} levels.",
    ]
