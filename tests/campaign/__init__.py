"""Runs three workers under load and faults, then verifies their output. The entry point is `run.run_campaign`."""
