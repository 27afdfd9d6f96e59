"""The bundled simulator, the demo policy and its trainer. Internal: `evenstep demo` is the stable way in."""

from pathlib import Path

DEMO_CHECKPOINT = Path(__file__).parent / "checkpoint"
