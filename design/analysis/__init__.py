"""What the schemes' formulas say, with no plan built."""
