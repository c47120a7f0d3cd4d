"""The pure core: formats, rules and verdicts. It does no I/O and never reads the system clock."""
