"""msgspec before 0.23 crashes if a thread reads a type that another is still looking into."""

HOST = """
import dataclasses
from concurrent.futures import ThreadPoolExecutor
import msgspec

is_looking, may_go_on = threading.Event(), threading.Event()

def slow():
    is_looking.set()
    may_go_on.wait()
    return int

@dataclasses.dataclass
class Line:
    count: "slow()"

@dataclasses.dataclass
class Order:
    line: Line

def read():
    return msgspec.json.decode(b'{"line": {"count": 1}}', type=Order)

first = ThreadPoolExecutor().submit(read)
is_looking.wait()
threading.Timer(0.1, may_go_on.set).start()  # The second read may rightly wait for the first.
print(read(), first.result())
"""


def test_two_threads_may_be_the_first_to_read_a_type(start_host):
    assert start_host(HOST).output().split() == ["Order(line=Line(count=1))"] * 2
