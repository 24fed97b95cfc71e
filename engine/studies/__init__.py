"""A study is a job of many requests with one stored result. Each kind is a recipe over `engine/grid`."""
