"""Sample data runs one way, and a file imports only from its own step and earlier ones.

read: `arrays`, `batches`, `specs`, `readers` (the table of formats), `torch_readers`; for a result, `files`
bind: `binding`, `trial`, `layout`; without data, `likely_inputs` and `synthetic`
check: `samples`, whose `load_samples` takes these three steps; then `split`
"""
