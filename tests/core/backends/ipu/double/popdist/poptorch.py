import poptorch

import popdist


class Options(poptorch.Options):
    def __init__(self, ipus_per_replica):
        super().__init__()
        assert ipus_per_replica == popdist.getNumIpusPerReplica()
        self.set("replicationFactor", popdist.getNumTotalReplicas() // popdist.getNumInstances())

    def replicationFactor(self, count):
        raise RuntimeError("poprun decides the number of replicas")
