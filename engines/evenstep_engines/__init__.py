"""How the graphs of a policy are planned, built, cached and run. Internal, like `evenstep_policy`."""
