import pytest
import torch

from numguard.checkpoints import check_file
from numguard.cli.check import main


@pytest.fixture
def save(tmp_path):
    def save(content, name="checkpoint.pt", **options):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        torch.save(content, path, **options)
        return path

    return save


@pytest.fixture(params=["zip", "legacy"])
def check(request, save):
    """Saves in each of torch's two formats, and checks the file."""

    def check(content, **options):
        path = save(content, _use_new_zipfile_serialization=request.param == "zip", **options)
        report = check_file(path)
        assert (report.error, report.format) == (None, f"torch-{request.param}")
        return report

    return check


@pytest.fixture
def command(capsys):
    def command(*arguments):
        code = main([str(argument) for argument in arguments])
        return code, *capsys.readouterr()

    return command
