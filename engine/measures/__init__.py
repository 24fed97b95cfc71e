"""What is measured of a row: whether its replies are right, and what they cost."""
