import asyncio
import json
from concurrent.futures import ThreadPoolExecutor

from tokenpace.ui.web.live import LiveAreas
from tokenpace.ui.web.widgets.markdown import _PARSER, GrowingMarkdown

PARAGRAPH = "The keeper climbed the stairs, lit the **lamp**, and watched the sea until the morning came.\n\n"


def test_a_frame_at_the_end_of_a_long_reply_parses_and_sends_no_more_than_one_at_its_start(monkeypatch):
    monkeypatch.setattr("tokenpace.ui.web.live.FRAME_S", 0)
    monkeypatch.setattr("tokenpace.ui.web.live.DRAWING_SHARE", 1e9)
    text, growing, areas, parsed = PARAGRAPH * 200, GrowingMarkdown(), LiveAreas(), []  # over 4,000 tokens
    ends, parse = list(range(len(text), 0, -40)), _PARSER.parse
    monkeypatch.setattr(_PARSER, "parse", lambda part: parsed.append(len(part)) or parse(part))
    key = areas.open(lambda: growing.render(text[: ends.pop()]), lambda: bool(ends)).split('"')[1].split("/")[-1]

    async def watch():
        return [json.loads(event[6:])[1] async for event in areas._changes(key) if event.startswith("data: ")]

    with ThreadPoolExecutor(1) as thread:  # Playwright may be running a loop on this one
        sent = [len(change) for change in thread.submit(asyncio.run, watch()).result()]
    assert len(sent) > 400
    assert max(sent[-50:]) <= 2 * max(sent[:50]) and max(parsed[-50:]) <= 2 * max(parsed[:50])
