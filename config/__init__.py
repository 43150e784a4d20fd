"""Data files: default settings, the Default template, redis.conf and systemd units."""
