"""A second model family, shaped like pi0.5, that uses nothing of Cosmos3. `COMMAND` is `evenstep` with it."""

import sys

TABLE_LINE = {"toy": (__name__, __name__)}
COMMAND = [sys.executable, "-m", __name__]
