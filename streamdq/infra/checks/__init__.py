"""Runs Python checks in child processes, because a thread cannot be interrupted in a system call or in C code."""
