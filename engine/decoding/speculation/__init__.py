"""Speculative decoding: tokens are proposed ahead, so that one step can check several."""
