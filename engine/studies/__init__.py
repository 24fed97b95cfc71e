"""A study is a job of many requests with one stored result. Every kind of study is built on `engine/grid`."""
