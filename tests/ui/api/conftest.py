import contextlib

import anthropic
import httpx
import openai
import pytest

from tests.support.page import serving
from tokenpace import Target
from tokenpace.engine.hosting.configuration import Hosting
from tokenpace.engine.hosting.limits import Limits
from tokenpace.ui.web.site import Site


@pytest.fixture
def serve(engine):
    """Starts the API without the page, and gives its address."""
    with contextlib.ExitStack() as stack:

        def serve(*targets, key=None, engine=engine, limits=None):
            public = {"public": True, "hosting": Hosting(limits=Limits(**limits))} if limits is not None else {}
            site = Site(engine, [Target.parse(target) for target in targets], **public)
            return stack.enter_context(serving(site, api_key=key, with_page=False))

        yield serve


@pytest.fixture
def url(serve, llama):
    return serve(f"{llama}@cpu")


@pytest.fixture
def client(url):
    with openai.OpenAI(base_url=f"{url}/v1", api_key="none", max_retries=0) as client:
        yield client


@pytest.fixture
def claude(url):
    with anthropic.Anthropic(base_url=url, api_key="none", max_retries=0) as client:
        yield client


@pytest.fixture
def http(url):
    with httpx.Client(base_url=url, timeout=60) as http:
        yield http
