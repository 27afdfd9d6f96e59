"""The parity gate for an engine with one graph."""

from evenstep_engines.parity.compare import compare_graphs


def compare(engine, spec, observer, on_device):
    return compare_graphs(engine, [spec], observer, on_device)[spec.name]
