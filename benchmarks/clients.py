"""LangChain and lm-evaluation-harness, unchanged, against a server of ours on loopback.

They need an environment of their own, with `lm-eval[api]` and `langchain-openai`; name its Python:
python -m benchmarks.clients PATH/bin/python
"""

import argparse
import json
import subprocess
import tempfile
from pathlib import Path

from benchmarks.common import print_setup
from benchmarks.evaluate_harness import run_harness, tasks
from benchmarks.stress_server import public_server

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LANGCHAIN = '''
import json, sys
from typing import Literal
from langchain_core.messages import HumanMessage
from langchain_core.tools import tool
from langchain_openai import ChatOpenAI
from pydantic import BaseModel

@tool
def weather(city: Literal["Paris", "Oslo"]) -> str:
    """Today's weather in a city."""
    return "Rain"

class Person(BaseModel):
    age: int
    city: Literal["Leeds", "York"]

found = {}
for route in ("chat", "responses"):
    model = ChatOpenAI(
        base_url=sys.argv[1], model=sys.argv[2], api_key="none", temperature=0, use_responses_api=route == "responses"
    )
    question = HumanMessage("What is the weather in Paris?")
    forced = model.bind_tools([weather], tool_choice="any")
    first, *rest = forced.stream([question])
    called = forced.invoke([question])
    turns = [question, called, weather.invoke(called.tool_calls[0])]
    found[route] = {
        "call": called.tool_calls[0]["args"],
        "streamed call": sum(rest, first).tool_calls[0]["args"],
        "after its result": model.bind_tools([weather]).invoke(turns, max_tokens=24).text,
    }
    for method in ("json_schema", "function_calling"):
        person = model.with_structured_output(Person, method=method).invoke("Ada is 36, and lives in Leeds.")
        found[route][method] = person.model_dump()
print(json.dumps(found, indent=1))
'''


def harness_gap(python: str, url: str, served: str) -> None:
    task = tasks()[0]
    through_us = f"model={served},base_url={url}/v1/completions,tokenizer={MODEL}"
    scores = []
    for backend in (("hf", f"pretrained={MODEL},dtype=float32"), ("local-completions", through_us)):
        with tempfile.TemporaryDirectory() as folder:
            scores.append(run_harness(python, backend, task, Path(folder)))
    pairs = list(zip(*scores, strict=True))
    gap = max(
        abs(float(a[0]) - float(b[0]))
        for own, ours in pairs
        for a, b in zip(own["filtered_resps"], ours["filtered_resps"], strict=True)
    )
    right = [sum(sample["acc"] for sample in samples) for samples in scores]
    alike = sum(own["acc"] == ours["acc"] for own, ours in pairs)
    print(json.dumps({"cases": len(pairs), "right": right, "judged alike": alike, "largest log-likelihood gap": gap}))
    if alike < len(pairs):
        raise SystemExit("The harness scores differently through the API.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("python")
    python = parser.parse_args().python
    print_setup()
    with (
        tempfile.TemporaryDirectory() as home,
        public_server(Path(home), f"{MODEL}@cpu/fp32", requests_per_minute=10_000) as server,
    ):
        subprocess.run([python, "-c", LANGCHAIN, f"{server.url}/v1", server.model], check=True)
        harness_gap(python, server.url, server.model)


if __name__ == "__main__":
    main()
