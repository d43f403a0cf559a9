"""A user's own images, where they are more than plain class folders that bring their splits.

A set is first read into rows, one for each file, which datasets.py decodes. `own` gets them from:

- a folder: `layouts` tells splits from classes, and `folders` tells masks from images;
- a CSV list: `lists` checks the lines that `tables` parsed, with `columns` and `finder`.

Each image's `fingerprints` show which are `copies` or of one scene (`bursts` has the search for
neighbours), and `splitting` keeps those on one side of a split. `masks` reads, writes and applies
masks.
"""
