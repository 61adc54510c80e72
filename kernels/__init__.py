"""The compiled inner loops of scoring. They take arrays and return arrays.

The code has three tiers. An inner loop (`@kernel`, with `@inline` helpers) processes one block and
allocates nothing. A parallel driver allocates its scratch memory and runs it over blocks on a `WorkerPool`.
A public function converts the inputs to the layout that the inner loop is compiled for.
"""
