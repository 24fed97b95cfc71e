"""The grid that studies share: it resolves targets, sends requests to them, and caches what comes back."""
