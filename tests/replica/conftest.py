import os
import uuid

import pytest


@pytest.fixture(scope="session")
def s3_server():
    from support.s3 import S3Server

    with S3Server() as server:
        yield server


@pytest.fixture
def s3(s3_server, monkeypatch):
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        monkeypatch.delenv(name)
    for name, value in s3_server.environment.items():
        monkeypatch.setenv(name, value)
    s3_server.fault, s3_server.url = None, f"s3://logs/{uuid.uuid4().hex}/state"
    s3_server.requests.clear()
    return s3_server


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "the bucket"


@pytest.fixture(params=["file", "s3"])
def url(request, folder):
    return folder.as_uri() if request.param == "file" else request.getfixturevalue("s3").url
