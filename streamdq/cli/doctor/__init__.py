"""Read-only checks of the live services against the requirements of gates. The entry point is `runner`."""
