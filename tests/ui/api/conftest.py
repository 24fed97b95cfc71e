import contextlib
import socket
import threading

import httpx
import openai
import pytest
import uvicorn
from fastapi import FastAPI

from tokenpace import Target
from tokenpace.ui.api.offers import Offers
from tokenpace.ui.api.routes import add_api


@pytest.fixture
def serve(engine):
    """Starts the API without the page, and gives its address."""
    with contextlib.ExitStack() as stack:

        def serve(*targets, key=None, engine=engine):
            app = FastAPI()
            add_api(app, engine, Offers(engine, [Target.parse(target) for target in targets]), key)
            listener = stack.enter_context(socket.create_server(("127.0.0.1", 0)))
            server = uvicorn.Server(uvicorn.Config(app, log_level="critical", timeout_graceful_shutdown=1))
            thread = threading.Thread(target=server.run, args=([listener],))
            thread.start()
            stack.callback(thread.join)
            stack.callback(setattr, server, "should_exit", True)
            return f"http://127.0.0.1:{listener.getsockname()[1]}"

        yield serve


@pytest.fixture
def url(serve, llama):
    return serve(f"{llama}@cpu")


@pytest.fixture
def client(url):
    with openai.OpenAI(base_url=f"{url}/v1", api_key="none", max_retries=0) as client:
        yield client


@pytest.fixture
def http(url):
    with httpx.Client(base_url=url, timeout=60) as http:
        yield http
