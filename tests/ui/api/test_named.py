import threading

import httpx
import openai
import pytest

from tests.support import wait_until
from tests.support.page import serving
from tokenpace import Target
from tokenpace.ui.web.site import Site

pytestmark = pytest.mark.slow

HELLO = {"messages": [{"role": "user", "content": "Hi"}]}


def test_a_named_preset_is_prepared_unasked_and_keeps_its_template(script, engine, llama, monkeypatch):
    engine.presets.folder.mkdir(parents=True)
    templates = {"a": "zephyr", "b": "inst"}
    presets = "".join(f"[models.{name}]\nmodel = '{llama}'\ntemplate = '{own}'\n" for name, own in templates.items())
    (engine.presets.folder / "mine.toml").write_text(presets)
    library, resume, placed = engine.router.local.placer.library, threading.Event(), []
    prepare, prepare_requests = library.prepare, engine.router.local.prepare

    def slowly(job, *arguments):
        job.report("download", "Downloading")
        assert resume.wait(60)
        return prepare(job, *arguments)

    monkeypatch.setattr(library, "prepare", slowly)
    monkeypatch.setattr(
        engine.router.local,
        "prepare",
        lambda job, asked, **more: placed.append(asked[0].target) or prepare_requests(job, asked, **more),
    )
    for public in (False, True):
        resume.clear()
        with serving(Site(engine, [Target("a", "cpu")], public=public, prepare=True)) as url:

            def ask(url=url):
                return httpx.post(f"{url}/v1/chat/completions", json={"model": "llama", **HELLO}, timeout=60)

            early = ask()
            resume.set()
            assert (early.status_code, early.headers["retry-after"]) == (503, "30")
            (answer,) = wait_until(lambda: [each for each in [ask()] if each.status_code != 503])
            assert answer.status_code == 200, answer.text
            assert placed.pop().startswith("a@cpu/")


def test_the_clients_stream_helper_takes_several_choices_and_its_own_parsed_message(script, url):
    client = openai.OpenAI(base_url=f"{url}/v1", api_key="none")
    earlier = [*HELLO["messages"], {"role": "assistant", "content": "{}", "parsed": {}}, *HELLO["messages"]]
    with client.chat.completions.stream(model="llama", messages=earlier, n=3, logprobs=True) as stream:
        choices = stream.get_final_completion().choices
    assert [choice.message.content for choice in choices] == [script.reply] * 3
    assert [len(choice.logprobs.content) for choice in choices] == [len(script.ids()) - 1] * 3
