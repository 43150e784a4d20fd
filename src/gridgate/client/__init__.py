"""The Python client: `Client`, `JobHandle`, and the HTTP transport."""
