"""Changes records in the stream: SQL assignments before the rules, and masks after them."""
