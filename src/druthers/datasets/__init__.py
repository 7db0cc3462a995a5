"""Clean, group, pair, split, write and analyse."""
