"""The only package that knows Redis: record schemas, typed commands, their Lua implementations, and migrations."""
