"""The few lines with which a program calls the target that a study has found."""

import json
from pathlib import Path
from typing import Any

import gradio as gr
import htpy as h

from tokenpace.engine.core.target import Target
from tokenpace.engine.studies.evaluate.records import EvalReport
from tokenpace.ui.web.site import Site
from tokenpace.ui.web.widgets import markup


def program_fold(site: Site, target: str, result: Any, visitor: gr.Request) -> h.Node:
    """Shows Python that calls the target, with an evaluation's own prompt if the target does not hold that."""
    parsed, prompt, system = Target.recorded(target), "your text", None
    if parsed.task is None and isinstance(result, EvalReport) and result.featured is not None:
        prompt, system = result.rows[result.featured].variant or prompt, result.system
    # The API has neither a study's unsaved tasks nor endpoints that the operator did not name.
    if not site.public and (parsed.remote or Path(parsed.task or "").is_absolute()):
        program = _with_engine(target, prompt, system)
    else:
        address = visitor.headers.get("origin") or str(visitor.base_url).rstrip("/")
        program = _with_openai(f"{address}/v1", site.served.public_name(target), prompt, system)
    listing = h.div(".tp-listing")[markup.button("Copy", "copy-code"), h.pre[h.code[program]]]
    return markup.fold("Use it from a program", listing)


def _with_openai(url: str, model: str, prompt: str, system: str | None) -> str:
    turns = [{"role": role, "content": text} for role, text in (("system", system), ("user", prompt)) if text]
    return (
        "from openai import OpenAI\n\n"
        f'client = OpenAI(base_url={_literal(url)}, api_key="the server\'s key, if it has one")\n'
        f"messages = {_literal(turns)}\n"
        f"reply = client.chat.completions.create(model={_literal(model)}, messages=messages, temperature=0)\n"
        "choice = reply.choices[0]\n"
        f"print(choice.message.content{', choice.confidence' if Target.recorded(model).task else ''})"
    )


def _with_engine(target: str, prompt: str, system: str | None) -> str:
    fields = ", ".join(
        f"{name}={_literal(text)}"
        for name, text in {"target": target, "system": system, "prompt": prompt}.items()
        if text
    )
    return (
        "from tokenpace import Engine, Request, Settings\n\n"
        "with Engine() as engine:\n"
        f"    print(engine.generate(Request({fields}, settings=Settings(temperature=0))).text)"
    )


def _literal(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)
