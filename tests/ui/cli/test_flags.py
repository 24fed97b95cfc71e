import pytest
import typer

from tests.support import run_command
from tokenpace.ui.cli.main import app, main


@pytest.mark.parametrize(
    "arguments",
    [
        "batch -m A --model B",
        "generate Hi --seed 1 --seed=2",
        "quality -m A -m B",
        "history list --limit 1 --limit 2",
    ],
)
def test_a_flag_with_one_value_is_not_given_twice(arguments, capsys):
    with pytest.raises(SystemExit) as ended:
        main(arguments.split())
    assert ended.value.code == 2 and "takes one value here, and was given 2" in capsys.readouterr().err


def commands(command, name="tokenpace"):
    yield name, command
    for inner, below in getattr(command, "commands", {}).items():
        yield from commands(below, f"{name} {inner}")


def test_every_command_flag_and_argument_has_a_sentence_of_help():
    texts = {}
    for name, command in commands(typer.main.get_command(app)):
        texts |= {name: command.help} | {f"{name} {each.opts[0]}": each.help for each in command.params}
    assert [name for name, text in texts.items() if not text or len(text.split()) < 3] == []


@pytest.mark.slow
def test_the_log_has_tracebacks_and_no_prompt(llama):
    result = run_command("--verbose", "generate", "zebra " * 2000, "-m", f"{llama}@cpu")
    assert result.returncode == 2
    assert [words for words in ("Traceback", f"Loaded {llama}", "zebra") if words not in result.stderr] == ["zebra"]
    assert "Traceback" in run_command("generate", "Hi", "-m", "./nowhere", env={"TOKENPACE_LOG": "debug"}).stderr


def test_without_the_log_an_error_is_one_line(call):
    status, _, err = call("generate", "Hi", "-m", "./nowhere")
    assert (status, "Traceback" in err) == (2, False)
