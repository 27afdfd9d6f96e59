"""Messages and stubs of the `evenstep.v1` gRPC API, generated from proto/ by `make stubs`."""
