"""Built-in filters. They use the public filter API only."""
