"""Rule keywords that read files, query services or run user code. They are loaded through entry points."""
