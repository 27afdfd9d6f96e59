"""One of Cosmos3's graphs as a plain float32 module."""

from evenstep_engines.cosmos3.graphs import graph_spec
from evenstep_engines.cosmos3.plan import Cosmos3Plan


def load_module(graph, checkpoint, geometry, device="cpu"):
    return graph_spec(graph, checkpoint, geometry, Cosmos3Plan(), "fp32").module(device)
