"""The typed declaration of each Lua command: its arguments, its reply, and whether it writes.

The class `HoldJob` declares lua/commands/hold_job.lua, whose header documents it. `Store.execute` runs a command.
"""
