"""Stands in for a package that a server imports but that no gRPC request reaches, on a machine that lacks it.

`make gpu-check` copies this file under that package's name. Whatever is imported from it does nothing.
"""

import sys
from importlib.util import spec_from_file_location

__path__ = []  # makes it a package


def __getattr__(name):
    if name.startswith("_"):  # Python and asyncio tell by these what an object is
        raise AttributeError(name)
    return _Inert


class _InertClass(type):
    def __getattr__(cls, name):
        return __getattr__(name)


class _Inert(metaclass=_InertClass):
    """Can be called, awaited and subclassed, and so can each of its attributes."""

    def __init__(self, *arguments, **options):
        pass

    def __getattr__(self, name):
        return __getattr__(name)

    def __await__(self):
        yield from ()
        return self


class _Submodules:
    @staticmethod
    def find_spec(name, path=None, target=None):
        return spec_from_file_location(name, __file__) if name.rpartition(".")[0] == __name__ else None


sys.meta_path.append(_Submodules)
