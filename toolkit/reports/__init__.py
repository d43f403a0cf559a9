"""Open models, apply the measures to them, and write the results up.

There are three parts, and none knows a later one.

1. The measures take tensors and give numbers. Most are in evaluate.py. They stand on `models`,
   which calls any network, and on `scores`, which counts right answers.
2. The study takes models and data sets, and fills in results.json. Start at `study`, which opens
   them. `plan` lists the tests, and the `apply_*` files hold them.
3. The report takes the results, and writes a page with figures. Start at `report`.

`inputs` has the types of what evaluate.py passes in, and `results` the types of what comes out.
"""
