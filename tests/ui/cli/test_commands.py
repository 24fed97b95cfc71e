import json
import signal
import socket
import subprocess
import sys

import pytest

from tests.support import ROOT, run_command, start_command, wait_until
from tests.support.timing import no_memory_child
from tokenpace import Engine, Run, Settings


@pytest.fixture
def quick(converted):
    """A target that starts without torch, for tests that need a real process."""
    return f"{converted('fp32')}@openvino/fp32"


def test_generate_streams_text_and_history_keeps_it(call, script, llama):
    script.reply = "[bold]今天[/bold]"
    status, out, err = call("generate", "Hi", "-m", f"{llama}@cpu")
    assert (status, out) == (0, "[bold]今天[/bold]\n")
    assert "first token" in err and "tokens/s" in err and "cold" in err
    assert [Run(**run).text for run in json.loads(call("history", "list", "--json")[1])] == [script.reply]
    assert f"{llama}@cpu/fp32" in call("history", "list")[1]


def test_every_setting_reaches_the_run(call, script, llama, tmp_path):
    (tmp_path / "t.jinja").write_text("{% for m in messages %}<{{ m.content }}>{% endfor %}", encoding="utf-16")
    flags = "--sampling focused --max-tokens 5 --top-k 3 --min-p 0.1 --seed 0 --stop x --stop y"
    more = (
        "--stop-token 9 --stop-token 7,8 --eos-token 5 --ignore-eos --no-kv-cache --system S --template t.jinja --json"
    )
    run = json.loads(call("generate", "Hi", "-m", f"{llama}@cpu", *flags.split(), *more.split())[1])
    assert run["prompt"] == "<S><Hi>"
    assert run["settings"] == Settings().model_dump() | {
        "max_tokens": 5,
        "temperature": 1.0,
        "top_k": 3,
        "top_p": 0.85,
        "min_p": 0.1,
        "repetition_penalty": 1.2,
        "seed": 0,
        "stop": ["x", "y"],
        "stop_tokens": [[9], [7, 8]],
        "eos_token": 5,
        "ignore_eos": True,
        "kv_cache": False,
    }


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("generate Hi --repetition-penalty 0", "--repetition-penalty: it should"),
        ("generate Hi --temperature nan", "--temperature"),
        ("generate Hi --max-tokens -1", "--max-tokens"),
        ("generate Hi --stop-token x", "not a token id"),
        ("generate Hi --template nope", "zephyr"),
        ("generate Hi --sampling nope", "greedy"),
        ("generate Hi -m a@tpu", "device 'tpu'"),
        ("generate Hi -m ./nowhere", "no folder"),
        ("generate Hi --memory-budget lots", "8GB"),
        ("eval --min-accuracy 0,7", "--min-accuracy: '0,7' is not an accuracy"),
        ("eval --max-p95=", "--max-p95: It is empty"),
        ("advise a --max-ttft=", "--max-ttft: It is empty"),
        ("tune cases.csv --name a --abstain-below=", "--abstain-below: It is empty"),
        ("eval --examples a.md -o a.md", "a.md is the input"),
        ("eval -o report.pdf", "--output: Cannot tell the format"),
        ("batch missing.txt", "no file"),
        ("batch -p Hi --batch-size 0", "--batch-size"),
        ("batch -p Hi -o nowhere/out.jsonl", "folder that exists"),
        ("models remove smollm2-135m@openvino/int4", "No conversion"),
        ("history list --limit -1", "-1"),
    ],
)
def test_bad_input_exits_with_2_and_prints_no_result(call, arguments, message):
    status, out, err = call(*arguments.split(), "--json")
    assert (status, out) == (2, "")
    assert message in err


def test_a_failure_in_mid_reply_exits_with_1_and_keeps_the_text(call, script, llama):
    script.reply, script.before_step = [40, 41, 42], lambda position: 1 / (position - 2)
    status, out, _ = call("generate", "Hi", "-m", f"{llama}@cpu", "--json")
    assert (status, json.loads(out)["token_ids"]) == (1, [40, 41])


def test_doctor(call, home):
    status, out, _ = call("doctor", "--json")
    assert (status, json.loads(out)["folders"]["data"]) == (0, str(home))
    (home / "presets").mkdir()
    (home / "presets/mine.toml").write_text("[oops")
    status, out, _ = call("doctor")
    assert (status, "mine.toml" in out) == (1, True)
    assert [line for line in out.splitlines() if line.endswith(" ")] == []


def test_doctor_breaks_a_long_list_into_lines(call, monkeypatch):
    many = [f"q{number}_k" for number in range(46)]
    monkeypatch.setattr("tokenpace.engine.core.devices.Device.precisions", many)
    out = call("doctor")[1]
    assert ", ".join(many) in " ".join(out.split())
    assert max(len(line) for line in out.splitlines() if "_k" in line) <= 80


def test_a_port_in_use_is_explained(call):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        status, _, err = call("serve", "--port", taken.getsockname()[1])
    assert (status, "--port" in err) == (1, True)


@pytest.mark.slow
def test_standard_input(quick):
    result = run_command("generate", "-", "-m", quick, "--raw", "--max-tokens", "2", "--json", stdin="\ufeff今天\r\n")
    assert json.loads(result.stdout)["prompt"] == "<s>今天"
    result = run_command("batch", "-", "-m", quick, "--max-tokens", "2", "--json", stdin="a\n\nb\n")
    assert json.loads(result.stdout)["done"] == 2


@pytest.mark.slow
def test_a_killed_batch_resumes(quick, tmp_path):
    (tmp_path / "in.txt").write_text("\n".join(f"Prompt {n}" for n in range(200)))
    output, arguments = (
        tmp_path / "in.txt.output.jsonl",
        ("batch", "in.txt", "-m", quick, "--max-tokens", "8", "--batch-size", "2", "--json"),
    )
    with start_command(*arguments) as process:
        wait_until(lambda: output.exists() and output.stat().st_size > 5000)
        process.kill()
    assert run_command(*arguments).returncode == 2
    summary = json.loads(run_command(*arguments[:6], "--json", "--resume").stdout)
    records = [json.loads(line) for line in output.read_text().splitlines()]
    assert 0 < summary["resumed"] < 200
    assert [record["context"] for record in records] == [f"Prompt {n}" for n in range(200)]
    assert summary["completion_tokens"] == sum(record["length"] for record in records)


@pytest.mark.slow
def test_ctrl_c_keeps_the_run(quick):
    arguments = ("generate", "Hi", "-m", quick, "--ignore-eos", "--no-kv-cache", "--max-tokens", "1000")
    with start_command(*arguments) as process:
        process.stdout.read(1)
        process.send_signal(signal.SIGINT)
        process.communicate()
    with Engine() as engine:
        assert (process.returncode, engine.history.list()[0].finish_reason) == (1, "cancelled")


WATCHED = """
import sys
sys.path.insert(0, {root!r})
events = []
sys.addaudithook(lambda name, _: events.append(name) if name in ("socket.connect", "socket.getaddrinfo") else None)
for name in {blocked!r}:
    sys.modules[name] = None
from tokenpace.ui.cli.main import main
try:
    main({arguments!r})
except SystemExit as exit:
    assert not exit.code
assert not events, events
"""


@pytest.mark.parametrize(
    ("placement", "blocked"),
    [
        (None, ["torch", "transformers", "openvino", "gradio", "sqlalchemy", "numpy"]),
        ("openvino", ["torch", "transformers", "gradio"]),
        ("cpu", ["openvino", "optimum", "nncf", "gradio", "fastapi", "plotly"]),
    ],
)
@pytest.mark.slow
def test_each_path_needs_only_its_own_libraries_and_no_network(quick, llama, placement, blocked):
    target = quick if placement == "openvino" else f"{llama}@cpu"
    arguments = ["generate", "Hi", "-m", target, "--max-tokens", "2"] if placement else ["--help"]
    code = WATCHED.format(root=str(ROOT), blocked=blocked, arguments=arguments)
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, errors="replace")
    assert result.returncode == 0, result.stderr


@pytest.mark.slow
def test_compare(call, llama):
    arguments = ("compare", "Hi", "-m", f"{llama}@cpu/fp32", "-m", f"{llama}@cpu/bf16", "--max-tokens", "4")
    status, out, _ = call(*arguments, "--json")
    assert (status, [run["target"] for run in json.loads(out)]) == (0, [f"{llama}@cpu/fp32", f"{llama}@cpu/bf16"])
    status, out, err = call(*arguments, "-m", "./nowhere")
    assert (status, "Error in C" in err, "A and B" in out, "Prefill" in out) == (2, True, True, True)


@pytest.mark.slow
def test_quality(call, llama, tmp_path, monkeypatch):
    no_memory_child(monkeypatch)
    (tmp_path / "p.csv").write_text("id;prompt\n1;Hello\n2;Bye\n")
    arguments = ("quality", "-m", f"{llama}@cpu/bf16", "--prompts", "p.csv", "--max-tokens", "5")
    report = json.loads(call(*arguments, "--reference", f"{llama}@cpu/fp32", "--json")[1])
    assert report.keys() >= {"kl_mean", "kl_p99", "top1_agreement", "perplexity", "reference_perplexity"}
    assert (report["tokens"], report["kl_mean"] > 0) == (10, True)
    assert "against llama · PyTorch fp32" in call(*arguments)[1]
