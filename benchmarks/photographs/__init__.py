"""The benchmarks of diagnose.py, cure.py and the toolkit. README.md has their results."""
