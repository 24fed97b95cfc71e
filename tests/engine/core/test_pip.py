import zipfile

import pytest

from tokenpace.engine.core.pip import PipFailed, install_into
from tokenpace.engine.core.stream import Job

pytestmark = pytest.mark.slow


def test_a_wheel_is_installed_into_a_folder_and_a_failure_names_its_cause(tmp_path, monkeypatch):
    monkeypatch.setenv("PIP_NO_INDEX", "1")
    wheel = tmp_path / "tiny-1-py3-none-any.whl"
    with zipfile.ZipFile(wheel, "w") as archive:
        archive.writestr("tiny.py", "SIZE = 1")
        archive.writestr("tiny-1.dist-info/METADATA", "Metadata-Version: 2.1\nName: tiny\nVersion: 1\n")
        archive.writestr("tiny-1.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
        archive.writestr("tiny-1.dist-info/RECORD", "")
    install_into(Job(), tmp_path / "part", [str(wheel)], tmp_path)
    assert (tmp_path / "part" / "tiny.py").read_text() == "SIZE = 1"
    wheel.write_text("cut")
    with pytest.raises(PipFailed, match=r"(?i)error.*tiny"):
        install_into(Job(), tmp_path / "other", [str(wheel)], tmp_path)
