"""Commands that read any source and change nothing: check, profile, suggest, compare and backtest."""
