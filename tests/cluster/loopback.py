"""A real Ray cluster on this machine, for the tests and the benchmark."""

import os
import socket
from functools import cache
from pathlib import Path

OBJECT_STORE_BYTES = 100 * 2**20
SETTINGS = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}


class NotIsolated(Exception):
    pass


def require_isolation():
    """Ray's defaults contact outside addresses, so it starts only where it cannot."""
    problems = [f"the interface {name} exists" for _, name in socket.if_nameindex() if name != "lo"]
    problems += [f"{name} is not {v}" for name, v in SETTINGS.items() if os.environ.get(name) != v]
    if not (Path.home() / "ray_bootstrap_config.yaml").exists():
        problems.append("the home folder has no ray_bootstrap_config.yaml")
    if problems:
        raise NotIsolated(
            f"Ray was not started: {'; '.join(problems)}. "
            "Run this command through tests/cluster/isolated.sh."
        )


def start_head(**options):
    """Its processes end with this one."""
    require_isolation()
    from ray.cluster_utils import Cluster

    cluster = Cluster()
    add_node(cluster, include_dashboard=False, **options)
    return cluster


def add_node(cluster, **options):
    return cluster.add_node(
        node_ip_address="127.0.0.1", object_store_memory=OBJECT_STORE_BYTES, **options
    )


@cache
def shared_cluster():
    """A head and a second node, with two CPUs each. Only the second has a GPU, in name."""
    require_isolation()
    os.environ["PYTHONPATH"] = str(Path(__file__).parent.parent)
    quick_to_miss_a_node = {"health_check_initial_delay_ms": 0, "health_check_period_ms": 500}
    cluster = start_head(num_cpus=2, resources={"head": 8}, _system_config=quick_to_miss_a_node)
    add_node(cluster, num_cpus=2, num_gpus=1, resources={"second": 8})
    return cluster


def owners():
    """Every named actor on the cluster."""
    import ray

    assert ray.is_initialized()
    return ray.util.list_named_actors(all_namespaces=True)


def owner_pid():
    """The process of the cluster's only owner."""
    import ray

    (owner,) = owners()
    return ray.get(ray.get_actor(**owner).__ray_call__.remote(lambda _: os.getpid()))
