"""The embedded cluster: Redis and all roles on one host, under supervisord."""
