"""The parity gate: no engine serves before it has been compared with eager torch."""
