"""The machinery behind every op: definitions, dispatch and plugins. It knows no op."""
