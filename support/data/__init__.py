"""Pictures in, tensors out.

A set is first read into rows (`rows`), one for each file, and only then decoded (`images`, through
`cache`) into the tensors of `splits`. The rows of a user's set (`own`) come from:

- a folder: `layouts` tells splits from classes, and `folders` lists the files;
- a CSV list: `lists` checks the lines that `tables` parsed, with `columns` and `finder`.

Each image's `fingerprints` show which are `copies` or of one scene (`bursts` has the search for
neighbours), and `splitting` keeps those on one side of a split. `downloads` fetches the official
sets, and `masks` reads, writes and applies masks.
"""
