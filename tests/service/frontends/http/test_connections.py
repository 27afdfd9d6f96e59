"""The HTTP port of a service that has no policy yet."""

import asyncio

import pytest

from evenstep_service.config.access import Access
from evenstep_service.config.options import HttpOptions, ServingOptions
from evenstep_service.frontends.http import app, server
from evenstep_service.frontends.intake import Intake
from evenstep_service.observability.metrics import Metrics
from evenstep_service.runtime.service import InferenceService

POST = b"POST /predict HTTP/1.1\r\nHost: a\r\nContent-Type: application/json\r\nContent-Length: %d\r\n\r\n"


@pytest.mark.parametrize(
    ("sent", "answer"),
    [
        (b"", b""),
        (b"GET / HTTP/1.1\r\nHo", b""),
        (b"GET / HTTP/1.1\r\nHost: a\r\n\r\nGET /", b"HTTP/1.1 503"),
        (POST % 2 + b"{}", b"HTTP/1.1 503"),
        (POST % 2 + b"{", b"HTTP/1.1 408"),
    ],
)
def test_a_client_that_falls_silent_is_closed(monkeypatch, sent, answer):
    monkeypatch.setattr(server, "_IDLE_SECONDS", 0.2)
    monkeypatch.setattr(app, "_BODY_SECONDS", 0.2 if sent.endswith(b"{") else 20)

    async def talk():
        service = InferenceService(Metrics(), ServingOptions())
        frontend = server.HttpFrontend(service, Access(), HttpOptions(), Intake(service.options, service.metrics))
        reader, writer = await asyncio.open_connection("127.0.0.1", await frontend.start("127.0.0.1", 0))
        try:
            writer.write(sent)
            return await asyncio.wait_for(reader.read(), 20)
        finally:
            writer.close()
            await frontend.stop(1)
            service.close()

    assert asyncio.run(talk())[:12] == answer
