"""What the world model and a policy's video need beside the policy's engines."""
