import pytest

from tokenpace.ui.cli.main import main


@pytest.fixture
def call(capsys):
    """Runs a command in this process, and returns its exit status, standard output and standard error."""

    def call(*arguments):
        with pytest.raises(SystemExit) as exit:
            main([str(argument) for argument in arguments])
        return (exit.value.code, *capsys.readouterr())

    return call
