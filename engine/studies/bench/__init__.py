"""A benchmark times targets repeatedly, under controlled conditions."""
