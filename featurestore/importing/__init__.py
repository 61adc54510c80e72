"""Convert files and in-memory arrays to a store, in two steps.

1. `builder.ImportPlanBuilder` makes an immutable `plan.ImportPlan`. It reads shapes and per-row vectors such
   as labels and ids, but no matrix. `keys.resolve_key` selects every array, by the table in `roles`, and
   `joins.join_rows` matches the rows of different files.
2. `execution.execute_plan` converts the plan to a `Store` whose matrices stream from the source files.
"""
