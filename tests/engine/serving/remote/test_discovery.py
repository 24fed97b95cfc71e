import json
import socket

import pytest

from tokenpace import Engine, InputError, Request
from tokenpace.engine.serving.remote.endpoints import KNOWN_SERVERS
from tokenpace.ui.cli.main import main


@pytest.fixture
def running(mock, monkeypatch):
    """Ollama answers, and LM Studio does not."""
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        monkeypatch.setitem(KNOWN_SERVERS, "ollama", ("Ollama", mock.url))
        monkeypatch.setitem(KNOWN_SERVERS, "lmstudio", ("LM Studio", f"http://127.0.0.1:{closed.getsockname()[1]}"))
        yield mock


def test_a_running_server_becomes_a_target_only_once_it_is_looked_for(running):
    request = Request(target="m@ollama", prompt="Hi")
    with Engine() as engine:
        with pytest.raises(InputError, match="Unknown device"):
            engine.generate(request)
        (found,) = engine.find_servers()
        assert (found.program, found.targets[0]) == ("Ollama", request.target)
        assert engine.generate(request).text == "Hello world"


def test_the_command_lists_its_models(running, capsys):
    with pytest.raises(SystemExit):
        main(["servers", "--json"])
    assert [(found["name"], found["url"]) for found in json.loads(capsys.readouterr().out)] == [("ollama", running.url)]
