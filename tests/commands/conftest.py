from types import SimpleNamespace

import pytest

from ms_optim.commands import main


@pytest.fixture
def command(tmp_path, monkeypatch, capsys):
    """Run a command in this process, in an empty directory, and return its status and output."""
    monkeypatch.chdir(tmp_path)

    def run(*arguments):
        status = main([str(argument) for argument in arguments])
        out, err = capsys.readouterr()
        return SimpleNamespace(status=status, out=out, err=err)

    return run


@pytest.fixture
def refusal(command):
    """Run a command that must refuse its input, and return the one line that it prints."""

    def run(*arguments):
        result = command(*arguments)
        assert result.status == 2
        (line,) = result.err.splitlines()
        return line

    return run
