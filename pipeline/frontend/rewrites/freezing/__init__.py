"""The option "freezing": takes what depends on weights alone out of an inference graph.

`batch_norms`, `siblings` and `windows` write more of a graph in that form, as the other rewrites do
when they lay a weight out or pad it. `split` then moves it into recipes for `runtime/folding.py`.
"""
