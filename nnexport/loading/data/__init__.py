"""Sample data. It runs one way, and a file imports only from its own step and earlier ones.

read    `arrays`, `specs`, `readers` (the table of file formats), `torch_readers`
bind    `binding` (keys to arguments), `trial` (runs the model), `layout` (dtypes and batch axes)
check   `dataset`
split   `split`

`samples.load_samples` takes the first three steps. Without data, `synthetic` makes some up from
`likely_inputs`. `files.read_batches` reads data for an exported model, without torch.
"""
