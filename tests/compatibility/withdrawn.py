"""What a release offered and a later one took away on purpose. CHANGELOG.md must give each an upgrade step."""

# Flags (each spelling, and with it its variable), metrics, and the client's names, as surface.json writes them.
WITHDRAWN = {"--compile", "--no-compile"}
