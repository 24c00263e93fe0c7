"""Opens the pickles in tests/formats. This module imports nothing of the package."""

import gzip
import pickle

# The pickles name the user's own classes and functions by the modules that then held them.
MOVED = {"tests.models": "tests.support.models", "tests.pickled": "tests.support.pickled"}


class Unpickler(pickle.Unpickler):
    def find_class(self, module, name):
        return super().find_class(MOVED.get(module, module), name)


def unpickled(path):
    with gzip.open(path) as file:
        return Unpickler(file).load()
