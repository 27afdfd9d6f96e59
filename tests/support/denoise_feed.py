"""A small denoise call, on which two ways to run the graph are compared."""

from evenstep_engines.cosmos3.graphs import graph_spec
from evenstep_engines.cosmos3.plan import Cosmos3Plan
from evenstep_engines.parity.limits import distance
from evenstep_engines.parity.probes import Call, engine_feed
from evenstep_policy.checkpoint import open_checkpoint
from evenstep_policy.cosmos3.graphs import Geometry
from evenstep_policy.graphs import Shape

GEOMETRY = Geometry(32, 32, (("video", 18), ("action", 5)))


def spec_and_feed(checkpoint, precision="fp32", scales=None):
    """Rows of a full, a short and a one-token prompt, whose padding and last tokens are loud."""
    spec = graph_spec("denoise", open_checkpoint(checkpoint), GEOMETRY, Cosmos3Plan(), precision, scales)
    call = Call(Shape("denoise", 3, 21), (21, 9, 1))
    return spec, engine_feed(spec, call, {length: spec.probe(length) for length in call.lengths})


def worst_distance(stock, other, feed):
    expected, actual = stock(feed), other(feed)
    return max(distance(a, b) for name in expected for a, b in zip(actual[name], expected[name], strict=True))
