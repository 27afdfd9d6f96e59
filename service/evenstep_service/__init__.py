"""How a policy is served: the scheduler, the front doors, metrics and the `evenstep` command."""
