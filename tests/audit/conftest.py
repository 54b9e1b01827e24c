import shutil

import pytest
from audit_support import write_sample


@pytest.fixture(scope="session")
def sample(tmp_path_factory):
    """A log that tests only read."""
    path = tmp_path_factory.mktemp("sample") / "log"
    write_sample(path)
    return path


@pytest.fixture
def copy(sample, tmp_path):
    return shutil.copytree(sample, tmp_path / "copy")
