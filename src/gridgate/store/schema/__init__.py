"""The definition of every stored record. `store/lua_schema.py` generates Lua's field lists and constants from it.

Records are JSON. A field that has its default value is normally omitted, so Lua reads it as nil.
Times are seconds since the epoch by Redis's clock, unless a field says otherwise.
"""
