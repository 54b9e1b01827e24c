"""What the tests of replicas share."""

import shutil

from support.audit import verified
from support.erasure import AGENTS

from graphfold.actors import System
from graphfold.eventlog.replica.buckets import open_bucket


def objects_of(url):
    bucket = open_bucket(url)
    names = sorted(bucket.sizes())
    return dict(zip(names, bucket.get(names), strict=True))


def objects_with(url, text):
    return [name for name, data in objects_of(url).items() if text.encode() in data]


def after_losing(path, url, agents=AGENTS, **options):
    """A system in the empty place of that directory, whose log is sound."""
    shutil.rmtree(path, ignore_errors=True)
    system = System(path, agents, replica=url, **options)
    verified(path)
    return system
