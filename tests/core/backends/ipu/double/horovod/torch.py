"""A test double of Horovod, for the instances of the popdist double."""

import popdist

allgather_object = popdist.exchange
local_rank = popdist.getInstanceIndex
local_size = popdist.getNumInstances


def init():
    assert popdist.isPopdistEnvSet()
