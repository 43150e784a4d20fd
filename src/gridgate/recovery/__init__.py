"""The decisions of crash recovery, as pure functions. docs/recovery.md gives the same rules for users."""
