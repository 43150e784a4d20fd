"""Injects faults into a running cluster, and checks the guarantees in docs/recovery.md against the commands' marks."""
