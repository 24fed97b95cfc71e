"""What measurements mean: statistics, limits, baselines and the verdict."""
