import pytest

PLACES = ["disk", "postgres"]  # a bucket runs the disk's queries, so only the tests of storage itself add it


def pytest_generate_tests(metafunc):
    """Each test here runs on a disk and on PostgreSQL, unless it or its file has a `places` mark."""
    mark = metafunc.definition.get_closest_marker("places")
    metafunc.parametrize("place", mark.args if mark else PLACES, indirect=True)


@pytest.fixture(autouse=True)
def place(request, home, tmp_path, monkeypatch):
    if request.param == "bucket":
        monkeypatch.setenv("TOKENPACE_BUCKET", str(tmp_path))  # which holds the data folder too
    if request.param == "postgres":
        monkeypatch.setenv("TOKENPACE_DATABASE_URL", request.getfixturevalue("postgres").new_database())
    return request.param
