"""The HTTP application around the routes: declarations, access, messages, TLS and OpenAPI."""
