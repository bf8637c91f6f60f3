"""The activation study: a grid of runs, and the report on them (docs/study.md)."""
