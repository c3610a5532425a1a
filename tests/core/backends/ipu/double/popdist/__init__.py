"""A test double of popdist and poprun. Instances are threads, which take turns as if each had its own process."""

import copy
import threading
from concurrent.futures import ThreadPoolExecutor

_thread = threading.local()


class _Pod:
    def __init__(self, instances, replicas, ipus_per_replica):
        self.instances, self.replicas, self.ipus_per_replica = instances, replicas, ipus_per_replica
        self.turn, self.barrier, self.posted = threading.Lock(), threading.Barrier(instances), [None] * instances


def poprun(command, instances, replicas, ipus_per_replica):
    """What `command` returns in each instance."""
    pod = _Pod(instances, replicas, ipus_per_replica)

    def instance(index):
        _thread.pod, _thread.index, _thread.joined = pod, index, False
        try:
            with pod.turn:
                return command()
        except BaseException:
            pod.barrier.abort()
            raise

    with ThreadPoolExecutor(instances) as pool:
        runs = [pool.submit(instance, index) for index in range(instances)]
    runs_by_cause = sorted(runs, key=lambda run: isinstance(run.exception(), threading.BrokenBarrierError))
    return [run.result() for run in runs_by_cause]


def exchange(value):
    if not isPopdistEnvSet():
        return [value]
    assert _thread.joined, "popdist.init() comes first"
    pod = _thread.pod
    pod.posted[_thread.index] = copy.deepcopy(value)
    pod.turn.release()
    try:
        pod.barrier.wait(timeout=300)  # an instance that leaves out a collective call would hang a real pod
        values = list(pod.posted)
        pod.barrier.wait(timeout=300)
    finally:
        pod.turn.acquire()
    return values


def isPopdistEnvSet():
    return hasattr(_thread, "pod")


def init():
    _thread.joined = True


def getInstanceIndex():
    return getattr(_thread, "index", 0)


def getNumInstances():
    return _thread.pod.instances


def getNumTotalReplicas():
    return _thread.pod.replicas


def getNumIpusPerReplica():
    return _thread.pod.ipus_per_replica
