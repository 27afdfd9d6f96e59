"""What a policy computes. Internal: only the command, the gRPC API and `evenstep_client` are stable."""
