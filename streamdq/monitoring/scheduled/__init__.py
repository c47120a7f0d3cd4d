"""Scheduled checks. The monitor leader starts each run in a child process, and evaluates its result."""
